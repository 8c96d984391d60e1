"""One call of an operator: its values, and the forms in which it is given them."""

from functools import cached_property

import attrs
import numpy as np

import opswitch as osw
from opswitch.dispatch.call import checked_inputs, plan_for
from opswitch.operators.optimizers import RULES
from opswitch.registry import table
from opswitch.registry.records import Definition
from tests.differential import recipes
from tests.differential.agreement import within_absolute_accuracy
from tests.differential.dice import (
    DENSE_FORMS,
    FORMS,
    OTHER_DTYPES,
    REFERENCE,
    SPOILERS,
    WRITABLE_FORMS,
    Dice,
    near_the_limit,
    one_at_the_limit,
    spoil,
    without_subnormals,
)

osw.ops  # noqa: B018 - registers the built-in operators
# The primitives' attributes are NumPy's functions and indices, which `programs.py` draws.
OPERATORS = [op for op in table.definitions() if not op.primitive]


def weight(op):
    """More cases go to the operators that have more ways to go wrong."""
    layered = op.name.removeprefix("_backward_") in recipes.RECIPES
    return 1 + (len(op.kernels) > 1) + 6 * layered + 4 * ("onvolution" in op.name)


def some_name(seed, operators=OPERATORS):
    return Dice(seed).choices(operators, list(map(weight, operators)))[0].name


def as_tuple(result):
    return result if isinstance(result, tuple) else () if result is None else (result,)


def planned_call(op, inputs, keywords):
    """The plan of a call, and the inputs as its kernel gets them."""
    given, attributes = op.schema.bind(inputs, keywords)
    tensors = checked_inputs(op, given)
    return plan_for(op, tensors, attributes), tensors


def declared_outputs(op, inputs, keywords):
    return planned_call(op, inputs, keywords)[0].request.outputs


@attrs.frozen
class Call:
    """`values` are dense arrays in C order, or None for an absent input."""

    op: Definition
    values: list
    forms: list
    attrs: dict

    @classmethod
    def of_sample(cls, op, sample, rng=None, dtype=np.float32):
        arrays = sample.arrays(rng or np.random.default_rng(0), dtype)
        values = [None if each is None else osw.to_dense(each) for each in arrays]
        forms = [{"default": "plain"}.get(kind, kind) for kind in map(osw.stype, arrays)]
        return cls(op, values, forms, dict(sample.attrs))

    @cached_property
    def checked_attrs(self):
        return self.op.schema.static_attributes(self.attrs)

    @property
    def mutated(self):
        return self.op.mutated_positions(self.checked_attrs)

    @property
    def is_dense(self):
        return all(form in DENSE_FORMS or form == "broadcast" for form in self.forms)

    def inputs(self):
        pairs = zip(self.values, self.forms, strict=True)
        return [None if value is None else FORMS[form](value) for value, form in pairs]

    def run(self, inputs, **keywords):
        """The outputs, and after them the inputs that the operator changes."""
        return self.as_function()(inputs, **keywords)

    def as_function(self):
        """It holds nothing of the engine's but the operator, so it can be traced."""
        operator, attrs, mutated = self.op.operator, self.attrs, self.mutated

        def run(inputs, **keywords):
            outputs = as_tuple(operator(*inputs, **attrs, **keywords))
            return [*outputs, *(inputs[at] for at in mutated)]

        return run

    def expected(self, values=None):
        """The same from the reference body, on plain dense copies."""
        values = values or self.values
        dense = [None if each is None else each.copy() for each in values]
        with osw.config(**REFERENCE):
            results = [osw.to_dense(each) for each in self.run(dense)]
        is_lazy = self.op.operator in RULES and self.checked_attrs.get("lazy_update", True)
        if is_lazy and "row_sparse" in self.forms[1]:
            # A lazy update leaves alone the rows that the gradient does not store.
            skipped = ~values[1].any(tuple(range(1, values[1].ndim)))
            for result, at in zip(results, self.mutated, strict=True):
                result[skipped] = values[at][skipped]
        return results

    def excuse(self, found, wanted):
        """The elements that docs/accuracy.md allows to differ."""
        if not self.is_dense and self.op.name.endswith(("mul", "div", "dot", "FullyConnected")):
            return np.isnan(wanted)  # An implicit zero stays zero, where NumPy has 0 * inf.
        if self.op.name == "prod":
            return self._leaves_the_range(found, wanted)
        return within_absolute_accuracy([(self.op.name, self.attrs)], found, wanted)

    def _leaves_the_range(self, found, wanted):
        """The products of finite factors that overflow or underflow on the way, in some order."""
        if wanted.dtype.kind != "f":
            return np.zeros(wanted.shape, bool)
        axes = {name: self.checked_attrs[name] for name in ("axis", "keepdims", "exclude")}
        logs = np.log(np.abs(self.values[0].astype(float)))
        finite = np.where(np.isfinite(logs), logs, 0)
        reach = np.maximum(*(osw.ops.sum((sign * finite).clip(0), **axes) for sign in (1, -1)))
        exact = osw.ops.sum(logs, **axes) + np.log(abs(float(self.checked_attrs["initial"] or 1)))
        tiny = float(np.finfo(wanted.dtype).smallest_normal)
        is_lost = ~np.isfinite(found) | (abs(found) < tiny)
        is_right = np.abs(np.log(np.abs(found.astype(float))) - exact) < 1e-4
        has_nan = osw.ops.sum(np.isnan(logs), **axes) > 0
        return (reach > -np.log(tiny)) & (is_lost | is_right) & ~has_nan

    def __str__(self):
        inputs = [
            "None" if value is None else f"{form} {value.dtype}{list(value.shape)}"
            for value, form in zip(self.values, self.forms, strict=True)
        ]
        arguments = [*inputs, *(f"{name}={value!r}" for name, value in self.attrs.items())]
        return f"{self.op.name}({', '.join(arguments)})"


def _sparse_form(dice, value, declared):
    """Now and then a sparse form, with most of `value` made zero for it."""
    kinds = ["row_sparse"] * (value.ndim > 0) + ["csr", "csr"] * (value.ndim == 2)
    kind = declared if declared != "plain" else dice.choice(kinds) if kinds else None
    if kind is None or (kind == "csr" and value.dtype == np.float16):
        return None
    emptied = dice.numpy.random(value.shape if kind == "csr" else len(value))
    value[emptied < dice.pick(0, 0.5, 0.9, 1)] = 0
    value[value == 0] = 0  # An implicit zero has no sign.
    return dice.pick(kind, f"unsorted {kind}", {"csr": "coo"}.get(kind, kind))


def _form(dice, call, position):
    value, declared = call.values[position], call.forms[position]
    mutated = position in call.mutated
    if value is None:
        return declared
    has_sparse_kernel = any(kernel.backend == "sparse" for kernel in call.op.kernels)
    if not mutated and (declared != "plain" or dice.chance(0.2 if has_sparse_kernel else 0.02)):
        return _sparse_form(dice, value, declared) or "plain"
    if dice.chance(0.5):
        return dice.pick("plain", "channels last")
    if value.ndim and not mutated and dice.chance(0.1):
        value[...] = value[:1]
        return "broadcast"
    return dice.choice(list(WRITABLE_FORMS if mutated else DENSE_FORMS))


def random_call(dice, name, dtypes=OTHER_DTYPES, spoiled=0.5):
    op = table.find(name)
    call = Call.of_sample(op, recipes.valid_sample(dice, op), dice.numpy)
    floats = [at for at, each in enumerate(call.values) if getattr(each, "dtype", 0) == "float32"]
    if floats and dice.chance(0.25):
        dtype = np.dtype(dice.choice(dtypes))
        for at in floats if dice.chance(0.8) else [dice.choice(floats)]:
            value = call.values[at] if dtype.kind == "f" else call.values[at] * 2
            call.values[at] = np.array(abs(value) if dtype.kind == "u" else value, dtype)
    if floats and dice.chance(spoiled):
        at = dice.choice(floats)
        mixes_signs = "weight" in op.schema.inputs or "dot" in name or "backward" in name
        spoil(
            dice,
            call.values[at],
            [*SPOILERS, one_at_the_limit] + [near_the_limit] * (not mixes_signs),
        )
        if op.schema.input_name(at) == "weight":
            without_subnormals(call.values[at])
    return attrs.evolve(call, forms=[_form(dice, call, at) for at in range(len(call.values))])


def call_for(dice, op, kernel):
    """A call that is likely to reach this kernel: float32, in the storage types that it takes."""
    call = Call.of_sample(op, recipes.valid_sample(dice, op), dice.numpy)
    forms = []
    for at, value in enumerate(call.values):
        takes = kernel.stypes[min(at, len(kernel.stypes) - 1)] if kernel.stypes else ["default"]
        kind = dice.choice(sorted(map(str, takes)))
        fits = value is not None and (value.ndim == 2 if kind == "csr" else value.ndim > 0)
        # A kernel of an operator that gives views is for the layouts that allow none.
        dense = dice.choice([*DENSE_FORMS]) if op.returns_view and value is not None else "plain"
        if not fits or kind == "default":
            forms.append(dense)
        else:
            # A sparse array that is changed in place must be canonical, and store every row.
            forms.append(kind if at in call.mutated else _sparse_form(dice, value, kind))
    return attrs.evolve(call, forms=forms)
