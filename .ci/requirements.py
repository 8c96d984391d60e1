"""Print requirements for one of CI's environments, worked out from pyproject.toml."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
if sys.argv[1] == "lowest":
    # Those with a marker are the native libraries, whose versions have stages of their own.
    bounds = [each.partition(",")[0] for each in project["dependencies"] if ";" not in each]
    print(*(f"{each.replace('>=', '==')}.*" for each in bounds))
else:
    wanted = [*project["dependencies"], *project["optional-dependencies"]["test"]]
    print(*(each.partition(";")[0] for each in wanted if not each.startswith("onednn")))
