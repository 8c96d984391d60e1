"""The statements that random NumPy programs are made of.

In a form, `{a;b}` is a choice and `$name` is filled by the method of that name in
`program_slots.Slots`. A form is an expression, unless its family is one that writes.
"""

from typing import NamedTuple


class Family(NamedTuple):
    """`kind` says what rounding may do to a statement, and so which operands it may take.

    move: only moves values, so it takes rounded ones too.
    exact: cannot round, and may be discontinuous, so it takes only exact values.
    sum: is exact in any order, given operands of few enough bits.
    round: takes operands of few bits, and may round.
    scale: may round, and does not enlarge the relative error of a rounded operand.
    """

    weight: float
    kind: str
    text: str
    writes: bool = False
    # The result depends on the sign of a zero or of a NaN, which kernels need not keep.
    signed: bool = False
    # Has long products. BLAS may skip a zero that meets an infinity, and float16 overflows.
    products: bool = False

    @property
    def forms(self):
        return [line.strip() for line in self.text.strip().splitlines()]


VIEWS = """
    $x[$index]
    $x[$index]
    $x[$index]
    {$x.T;$x.T;$x.mT;$x.transpose($order);np.transpose($x, $order)}
    {$x.swapaxes(;np.swapaxes($x, ;np.moveaxis($x, }$axis, $axis)
    {$x.reshape($reshaped);np.reshape($x, $reshaped);$x.reshape($reshaped, order="F")}
    {$x.ravel();np.ravel($x);$x.reshape(-1);$x.T.ravel();$x.ravel("F")}
    np.flip($x{;, $axis})
    {$x.diagonal();np.diagonal($x, {0;1;-1})}
    np.broadcast_to($x, ({1;2}, *$x.shape))
    {np.split($x, {1;2;[1];[1, 2]}, $axis);np.array_split($x, 2, $axis)}[{0;-1}]
    {np.expand_dims($x, $axis);np.squeeze($x);np.atleast_2d($x)}
"""
MOVES = """
    {$x.copy();np.copy($x);$x.copy("F");$x.flatten();$x.T.copy()}
    $x[$rows]
    {$x[..., $columns];$x[$rows, ..., None];$x[$rows, {0;-1;1:;::-1}];$x[$pairs]}
    {np.take($x, $rows, axis=0);$x.take($columns, axis=-1);$x[$rows, :, 0]}
    np.where($mask, {$x, $y;$y, $x})
    np.{concatenate;stack}([$x, $same{;, $x}], axis=$axis)
    np.{hstack;vstack;column_stack}(($x, $same))
    np.pad($x, {1;(0, 2);(1, 0)}{;;, mode="{edge;wrap;reflect}";, constant_values=2})
    np.roll($x, {1;-1;2;7}{;, axis=$axis})
    np.tile($x, {2;(2, 1);(1, 2)})
    {np.repeat($x, ;$x.repeat(}{2;2;0;3}{;, axis=$axis})
    np.{tril;triu;diag}($x{;, 1;, -1})
    np.{zeros;ones}_like($x)
"""
STORES = """
    $t = $y
    $t = $y
    $t = $y
    {$x[1:] = $w[:-1];$x[:-1] = $w[1:];$x[..., 1:] = $w[..., :-1];$x[...] = $w.T;$x[::-1] = $w}
    $x[$mask] = {0;$n}
    $x[$mask] = $same[$mask]
    {$x[$rows];$x[..., $columns];$x[$pairs]} = $y
    $x.fill($n)
    np.copyto($x, $y{;, where=$mask})
    $x.{reshape(-1);ravel();T.ravel()}[{0;-1;::2;1:}] = $n
    $x[0], $x[-1] = $x[-1]{;.copy()}, $x[0]{;.copy()}
"""
UPDATES = """
    {$x;$t} {+;-;*}= $y
    {$x;$t} {+;-;*}= $y
    {$x[1:] += $w[:-1];$x[:-1] -= $w[1:];$x[..., 1:] *= $w[..., :-1];$x += $w.T}
    $x[$mask] {*= 2;+= $n;-= $same[$mask]}
    {$x[$rows];$x[..., $columns];$x[$pairs]} {+;-;*}= $y
    np.{add;subtract;multiply}($same, $y, out=$x{;, where=$mask})
    np.{add;add;subtract}.at($x, {$rows;($pairs)}, $y)
    $x.{reshape(-1);ravel()}[{0;::2;1:}] += $n
"""
LOOPS = """
    for i in range(1, $few):\\n    $x[i] {+;-}= $x[i - 1]
    for i in range($few):\\n    $x[i] = $x[i - 1] + i
    for _ in range({2;3}):\\n    $x {+;-}= $y
    for row in $x:\\n    row {+;*}= 2
    for _ in range(2):\\n    $x[1:-1] = $x[2:] - $x[:-2]
"""
ARITHMETIC = """
    {$x {+;-;*} $y;$y {+;-;*} $x}
    {$x {+;-;*} $y;$y {+;-;*} $x}
    $x * $y {+;-} $y
    {-$x;+$x;np.square($x);$x**2;np.negative($x)}
    np.{add;subtract;multiply}.outer($x, $vector)
    $x * ($s {+;-;*} {1;2})
"""
SUMS = """
    {$x.sum($over);np.sum($x, $over);np.add.reduce($x, $over)}
    {$x.sum();$x[$mask].sum();np.sum($x, where=$mask)}
    {np.cumsum($x{;, $axis});$x.cumsum($axis);np.add.accumulate($x, $axis)}
    {np.diff($x, axis=$axis);np.trace($x);sum($x)}
"""
PRODUCTS = """
    {$x @ $right;np.matmul($x, $right);np.dot($x, $right);$x.dot($right)}
    {$x @ $x.mT;$x.T @ $x;np.tensordot($x, $same, $x.ndim);np.vecdot($x, $same)}
    np.outer($x, $vector)
    np.einsum("{...i,...i->...;...i,...j->...ij;i...,i...;ij,kj->ik;ij,ij->;ij,kl->il}", $x, $same)
    np.einsum({"{ii->i;ii}", $corner;"{ij->ji;...i->...;ijk->kj;i->}", $x})
"""
ORDERS = """
    {$x.{max;min}($over);np.{max;min}($x, $over);np.{maximum;minimum}.reduce($x, $over)}
    np.{maximum;minimum}($x, $y)
    np.sort($x, axis=$axis)
    {abs($x);np.abs($x)}
"""

GENERAL = [
    Family(16, "move", VIEWS),
    Family(11, "move", MOVES),
    Family(14, "move", STORES, writes=True),
    Family(14, "sum", UPDATES, writes=True),
    Family(3, "sum", LOOPS, writes=True),
    Family(8, "sum", ARITHMETIC),
    Family(5, "sum", SUMS),
    Family(5, "sum", PRODUCTS, products=True),
    Family(4, "exact", ORDERS),
    Family(
        11,
        "exact",
        """
        {$x {<;<=;>;>=;==;!=} $y;$y {<;>=;==} $x;$x != $x}
        {$x {&;|;^;<<;>>} $y;$y {&;|;^} $x;~$x;np.{gcd;lcm}($x, $y)}
        {np.logical_{and;or;xor}($x, $y);np.logical_not($x);np.{fmax;fmin;heaviside}($x, $y)}
        np.{isnan;isinf;isfinite;floor;ceil;trunc;rint;round;sign;fabs;conj;real;imag}($x)
        $x.astype($dtype{;;, copy=False})
        $x.astype($dtype)
        {np.clip($x, ;$x.clip(}{-1, 2;0, None;None, $y;$n, $y})
        {$x.{any;all}($over);np.count_nonzero($x, axis=$axis);$x.max($over, initial=0)}
        {$x.{argmax;argmin}({;$axis});np.argsort($x, axis=$axis, kind="stable")}
        np.{maximum;minimum;logical_or;bitwise_xor}.{accumulate($x, $axis);reduce($x, $over)}
        np.{maximum;less;equal;bitwise_and}.outer($x, $vector)
        {np.full_like($x, $n{;, dtype=$dtype});np.{zeros;ones}_like($x, dtype=$dtype)}
        """,
    ),
    Family(
        4,
        "exact",
        """
        {$x;$t} {&;|;^;<<;>>}= $y
        np.{maximum;minimum;greater}($same, $y, out=$x{;, where=$mask})
        np.{maximum;minimum}.at($x, $rows, $y)
        {np.clip($w, -1, 2, out=$x);np.abs($same, out=$x);$x.sort(axis=$axis)}
        """,
        writes=True,
    ),
    Family(
        2,
        "sum",
        """
        {$x.sum($over, dtype=$dtype);np.cumsum($x, $axis, dtype=$dtype)}
        np.{add;multiply}($x, $y, dtype=$dtype)
        {$x / {2;4;-0.5};$s {+;-;*} $n}
        """,
    ),
    Family(1, "sum", "np.cumsum($same, $along, out=$x)\n$x @= $square", True, products=True),
    Family(2, "sum", "{$x {//;%} $y;$y {//;%} $x;np.fmod($x, $y);divmod($x, $y)[1]}", signed=True),
    Family(1, "sum", "{$x;$t} {//;%}= $y", writes=True, signed=True),
    Family(0.5, "exact", "{np.signbit($x);np.copysign($x, $y)}", signed=True),
    Family(2, "round", "{$x / $y;$y / $x;$x ** $y;$x ** {3;-1};np.arctan2($x, $y)}", signed=True),
    Family(1.5, "round", "{$x;$t} {/;/;**}= $y", writes=True, signed=True),
    Family(0.5, "round", "np.{exp;tanh;sqrt}($same, out=$x{;, where=$mask})", writes=True),
    Family(
        5,
        "round",
        """
        np.{exp;exp2;expm1;log;log2;log10;log1p;sqrt;cbrt;deg2rad}($x)
        np.{sin;cos;tan;sinh;cosh;tanh;arcsin;arccos;arctan;arcsinh;arccosh;arctanh}($x)
        {np.hypot($x, $y);np.logaddexp(abs($x) * 1.0, 1);$x {+;*} 0.1}
        {$x.mean($over);np.mean($x, $over);$x[$mask].mean()}
        """,
    ),
    Family(
        3,
        "round",
        """
        {$x.{var;std}($over);np.{var;std}($x, $over, ddof=1)}
        np.linalg.norm($x{;, axis=$axis;, 1, $axis;, axis=$axis, keepdims=True})
        {$x.prod($over);np.cumprod($x, $axis);np.multiply.reduce($x, $over)}
        """,
        products=True,
    ),
    Family(2, "scale", "{$x * $y;np.sqrt(abs($x));np.tanh($x);np.arctan($x);abs($x).sum($over)}"),
]

# Arguments of sqrt, log and division stay away from zero, which a store may have put anywhere.
_CURVES = """
    np.{sin;cos;tanh;arctan;arcsinh}($x)
    {np.exp(-$x**2);np.log1p($x * $x);np.sqrt($x * $x + 1);$x**3;(1 + $x * $x) ** -0.7}
    {$y / (2 + np.sin($x));np.logaddexp($x, $y);np.hypot($x, 1.5);np.clip($x, -0.61, 0.83)}
    {$x.mean($over);$x.var($over);np.linalg.norm($x * $x + 1);$x.prod($over)}
"""
_CURVED_WRITES = """
    $t = np.{sin;tanh}($y)
    {$x;$t} /= 2 + np.cos($y)
    {$x **= 2;np.tanh($same, out=$x{;, where=$mask});$x[$mask] = np.sin($x[$mask])}
"""
SMOOTH = [
    Family(14, "smooth", VIEWS),
    Family(12, "smooth", MOVES),
    Family(12, "smooth", STORES, writes=True),
    Family(14, "smooth", UPDATES, writes=True),
    Family(3, "smooth", LOOPS, writes=True),
    Family(5, "smooth", _CURVED_WRITES, writes=True),
    Family(8, "smooth", ARITHMETIC),
    Family(5, "smooth", SUMS),
    Family(8, "smooth", PRODUCTS),
    Family(3, "smooth", ORDERS),
    Family(10, "smooth", _CURVES),
]
