"""skl2onnx's default exports give what they give on ONNX Runtime."""

import numpy as np
import onnx
import pytest

import opswitch as osw
from tests.formats.onnx.models import as_tuple, on_onnx_runtime
from tests.support import normal

pytestmark = pytest.mark.peers

X = normal(60, 4)
CLASSES = np.digitize(X[:, 0] + X[:, 1] * X[:, 2], [-0.5, 0.5])
LABELS = {"two": CLASSES // 2, "int": 2 * CLASSES + 1, "str": np.array(["a", "é", "c"])[CLASSES]}
WITH_GAPS = np.where(np.abs(X[::-1]) > 1.4, np.nan, X)
WORDS = np.array(["x", "yy", ""], object)[np.digitize(X, [-0.5, 0.5])]
TEXTS = np.array(["One fish, two fish", "Red FISH", "", "café 42"] * 15, object)


def estimator(name):
    """Steps are joined by +."""
    from sklearn.pipeline import make_pipeline
    from sklearn.utils import all_estimators

    classes = dict(all_estimators())
    steps = [classes[each]() for each in name.split("+")]
    few = {"n_estimators": 3, "random_state": 0} | ({"max_iter": 3} if "Hist" in name else {})
    for step in steps:
        step.set_params(**{key: few[key] for key in few.keys() & step.get_params()})
    return make_pipeline(*steps) if len(steps) > 1 else steps[0]


def assert_same(got, wanted):
    assert type(got) is type(wanted)
    if type(wanted) is list:
        assert [set(each) for each in got] == [set(each) for each in wanted]
        got, wanted = ([[x[key] for key in sorted(x)] for x in each] for each in (got, wanted))
        got, wanted = np.float32(got), np.float32(wanted)
    if wanted.dtype.kind == "f":
        np.testing.assert_allclose(got, wanted, 1e-4, 1e-5, strict=True)
    else:
        np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "x", "labels"),
    [
        ("StandardScaler+PCA+LogisticRegression", X, "str"),
        ("RandomForestClassifier", X, "str"),
        ("GradientBoostingClassifier", X, "two"),
        ("HistGradientBoostingClassifier", WITH_GAPS, "int"),
        ("SimpleImputer+SVC", WITH_GAPS, "int"),
        ("KNeighborsClassifier", X, "str"),
        ("Binarizer+BernoulliNB", X, "str"),
        ("LinearRegression", X.astype(np.float64), "int"),
        ("OneHotEncoder+LogisticRegression", WORDS, "two"),
        ("OrdinalEncoder", WORDS, "two"),
        ("TfidfVectorizer+LogisticRegression", TEXTS, "str"),
    ],
    ids=lambda each: each if type(each) is str else "",
)
def test_a_default_export_agrees(name, x, labels):
    from skl2onnx import to_onnx

    exported = to_onnx(estimator(name).fit(x, LABELS[labels]), x[:1])
    for node in exported.graph.node:
        if node.op_type == "StringNormalizer":
            # ONNX Runtime's default is a locale that many machines lack.
            node.attribute.append(onnx.helper.make_attribute("locale", "C.UTF-8"))
    model = osw.load_onnx(exported)
    for rows in (x, x[:1]):
        with osw.config(fallback="error"), osw.record() as calls:
            results = as_tuple(model(rows))
        for pair in zip(results, on_onnx_runtime(exported, rows), strict=True):
            assert_same(*pair)
        if any(node.op_type.startswith("Tree") for node in exported.graph.node):
            assert ("_region", "llvm") in [(each.op, each.backend) for each in calls]
