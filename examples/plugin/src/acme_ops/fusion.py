"""In a compiled graph, shrinking twice is shrinking once by the sum of the levels."""

import opswitch as osw
from acme_ops.shrink import acme_shrink


@osw.fusion(acme_shrink, acme_shrink)
def shrink_once(first: osw.Match, second: osw.Match) -> osw.Tensor:
    return acme_shrink(first.inputs[0], level=first.attrs["level"] + second.attrs["level"])
