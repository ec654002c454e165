"""A script that writes random array programs, runs them, and prints all that they show.

python random_programs.py FIRST_SEED COUNT small|large [--compile] [--near] [--rounded] [--show]

Its output must be the same under `python` and under `--distribute`. A line of a program that is
wrong prints its error, so the programs needn't be valid. With `--near`, sums and their like may
differ in their last bits and in their warnings, as they do on several devices. With `--rounded`,
so may every value.
"""

import hashlib
import random
import sys
import warnings

import numpy as np

NEAR, ROUNDED = "--near" in sys.argv, "--rounded" in sys.argv
SHAPES = {
    "small": [
        (7, 9),
        (3, 5, 18),
        (41,),
        (13, 40),
        (2, 150),
        (6, 6),
        (300, 3),
        (5, 1, 70),
        (40, 2, 3),
    ],
    "large": [
        (301, 250),
        (9, 50, 170),
        (90_001,),
        (3, 20_000),
        (260, 260),
        (30_000, 3),
        (9000, 2, 3),
    ],
}
DTYPES = "f8 f8 f8 f8 f4 f4 i8 i4 u1 ? i2 u8 c16 c16 c8 q".split()
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e38, -1e300, 1e-42, 1.0]
NUMBERS = """2 0 -1 0.5 3 -0.0 1e30 1e300 True 200 2**60 np.inf 1.5j np.float32(1.5) np.int8(3)
np.float64(2) np.array(0.25) np.complex128(0.3+1.1j) 0.1 1.7""".split()
VIEWS = """[1:] [:-1] [1:-1] [2:] [:-2] [::-1] [::2] [1::2] [...,1:] [...,:-1] [...,1:-1]
[...,::-1] .T [...,:1] [:1] [0] [-1] [...,0] [None] [...] .real .imag .reshape(-1) .ravel()
[1:-1,1:-1] [:-2,2:] [2:,1:-1] [1:-1,:-2] .swapaxes(0,-1)""".split()
# The views of each set have one shape.
NEIGHBOURS = [
    "[1:] [:-1]".split(),
    "[1:-1] [2:] [:-2] [-2:0:-1]".split(),
    "[...,1:] [...,:-1]".split(),
    "[1:-1,1:-1] [:-2,2:] [2:,1:-1] [1:-1,:-2] [:-2,1:-1]".split(),
    "[:-1:2] [1::2]".split(),
    ["", "", "", "", "[::-1]", "[...,::-1]", "[:1]", "[...,:1]"],
    *[[""]] * 3,
]
UNARY = """-{} | abs({}) | ~{} | +{} | {} ** 2 | {} ** 0.5 | {} ** 3 | {} ** -1 | {} ** 2.0
np.sqrt({}) | np.exp({}) | np.tanh({}) | np.log({}) | np.sin({}) | np.floor({}) | np.sign({})
np.square({}) | np.isnan({}) | np.isfinite({}) | np.logical_not({}) | {}.copy() | np.array({})
{}.astype('f4') | {}.astype('f8') | {}.astype('i2') | {}.astype(int)
{}.astype('?') | {}.astype(complex)
np.roll({}, 1, -1) | np.roll({}, -2, 0) | np.roll({}, (1, -1), (0, -1)) | np.roll({}, 5)
np.conj({}) | np.clip({}, -0.5, 1) | np.clip({}, 0, None) | summed(np.cumsum, {}, 0)
np.asfortranarray({}) | np.sort({}, kind=KIND) | summed(np.fft.fft, {})
summed(np.fft.rfft, {}.real, None, 0) | np.zeros_like({})
2.0 ** {} | np.copy({}) | np.asarray({})"""
BINARY = """{} + {} | {} - {} | {} * {} | {} / {} | {} + {} | {} - {} | {} * {} | {} * {} | {} // {}
{} % {} | {} < {} | {} >= {} | {} == {} | {} != {} | {} & {} | {} ^ {} | {} << {} | {} ** {}
np.maximum({}, {}) | np.minimum({}, {}) | np.arctan2({}, {}) | np.hypot({}, {}) | np.add({}, {})
np.logical_and({}, {}) | np.where({} > 0, {}, {}) | np.where({} < 1, 1.0, {})"""
REDUCTIONS = "sum sum sum mean max min any all var std prod argmax argmin".split()
AXES = ["", "", "0", "-1", "1", "(0, 1)", "-1, keepdims=True", "0, keepdims=True"]
STATEMENTS = """
{new} = {x} | {new} = {x} | {new} = {x} | {name} = {x} | {target}[...] = {x} | {target}[...] = {x}
{target} += {x} | {target} *= {x} | {target} -= {x} | {target} /= {x} | {target} **= 2 | {x}
np.multiply({x}, {x}, out={target}) | np.exp({x}, {target}) | {new} = {name}{view}
{name}[{name} > 0.5] = {number} | {target}[{x} > 0] = {x} | {name}[{name} < 0] *= 2
{new} = {name}[{target} > 0] | {new} = {name}[{name}[..., 0] < 1] | {name}[{name}[..., 0] > 1] += 1
{name}[0] = {number} | {name}[..., -1] = {name}[..., 0] | show({name}[(1,) * {name}.ndim])
show({reduction}) | show({reduction}) | {new} = {reduction} | del {name}; {name} = spare()
lent.append(lend({name}{view})) | lent.append(memoryview({name})) | write(lent) | show(*lent)
{name}[{name} > 0] = {name}[{name} > 0] * {number} | m = {name} < 1; {name}[m] = {name}[m] - b[m]
lent.clear() | {new} = lend({name}) | {new} = {name}[np.arange(len({name})) // 2]
{name}.sort(kind=KIND)
with np.errstate(all='ignore'): {new} = {x} | with np.errstate(all='raise'): {target} += {x}
for k in range(3): {target} += {x} * k | for k in range(3): {name} = {x}
"""


def options(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(" | ")]


class Writer:
    def __init__(self, seed):
        self.rng, self.names, self.views = random.Random(seed), ["a", "b", "c", "d"], [""]

    def __getitem__(self, part):
        choice = self.rng.choice
        if part == "new":
            return f"v{len(self.names)}"
        if part == "reduction":
            name, axis, x = choice(REDUCTIONS), choice(AXES), self.expression(2)
            call = choice([f"({{}}).{name}({axis})", f"np.{name}({{}}, {axis})"])
            return f"summed(lambda x: {call.format('x')}, {x})" if NEAR else call.format(x)
        if part == "x":
            return self.expression(3)
        if part == "target":
            return choice(self.names) + choice(self.views)
        if part == "name":
            return self.name
        return choice(NUMBERS if part == "number" else VIEWS)

    def expression(self, depth, may_be_number=False):
        luck = self.rng.random()
        if may_be_number and luck < 0.3:
            return f"({self['number']})"
        if not depth or luck > 0.75:
            return self["target"]
        form = self.rng.choice(options(UNARY if self.rng.random() < 0.35 else BINARY))
        number = self.rng.randrange(count := form.count("{}"))
        parts = [self.expression(depth - 1, count > 1 and i == number) for i in range(count)]
        return f"({form.format(*parts)})"

    def line(self):
        self.views, self.name = self.rng.choice(NEIGHBOURS), self.rng.choice(self.names)
        line = self.rng.choice(options(STATEMENTS)).format_map(self)
        if NEAR and "'raise'" in line:  # what a failed write has written may differ
            line = line.replace("+=", "+")
        if (new := self["new"]) in line:
            line = f"{new} = a\n{line}"
            self.names.append(new)
        return line


def drawn(rng, shape, dtype, is_wild):
    x = rng.normal(size=shape) * 3
    if is_wild:
        x.flat[rng.integers(x.size, size=len(SPECIAL))] = SPECIAL
    with np.errstate(all="ignore"):
        x = x > 0 if dtype == "?" else x + 1j * x[::-1] if dtype[0] == "c" else x
        x = np.array(x.astype(dtype), order="F" if rng.random() < 0.15 else "C")
    if NEAR and rng.random() < 0.85:  # what a new line of code makes starts on the device
        x, values = eval("np.empty(shape, dtype, 'F' if x.flags.fnc else 'C')"), x
        x[...] = values
    return x


def show(*values):
    """Only the sign and the payload of a NaN are left out."""
    for value in values:
        x = on_host(value) if NEAR and hasattr(value, "copy") else np.asarray(value)
        strides = [step for step, length in zip(value.strides, x.shape) if length > 1]
        parts = np.array([x.real, x.imag]) if x.dtype.kind == "c" else x
        bits = np.where(parts == parts, parts, np.nan) if parts.dtype.kind == "f" else parts
        if ROUNDED and bits.dtype.kind == "f":
            bits = np.strings.mod("%.3e", bits).astype("S12")
        digest = hashlib.md5(bits.tobytes()).hexdigest()
        kind = type(value).__name__
        print(
            kind.replace("longlong", "int64") if NEAR else kind,
            x.dtype.str,
            x.shape,
            strides,
            digest,
        )


def summed(function, x, *args):
    """With `--near`, NumPy's own result takes the place of one that is near it."""
    found = function(x, *args)
    if not NEAR or found.dtype.kind not in "fc":
        return found
    with np.errstate(all="ignore"):
        x = on_host(x)
        expected, scale = function(x, *args), np.maximum(abs(x).astype("f8").sum(), 1)
        bound = 100 * np.finfo(found.dtype).eps * np.maximum(scale, x.size * abs(expected))
        if (abs(on_host(found) - expected) > bound).any() and scale < 1e30:
            print("too far from NumPy's result")
    if found.ndim:
        found[...] = expected
    return found if found.ndim else expected


def on_host(x):
    """A copy, so that `x` stays where it is."""
    return LIBRARY["lend"](x.copy("K")) if np.ndim(x) else x


def write(lent):
    for each in lent:
        np.asarray(each).flat[::7] = 3


LIBRARY = {"__file__": "/site-packages/library.py", "__name__": "library", "np": np}
exec("def lend(x): return np.asarray(x) if len(x) % 2 else (x.dtype, x)[1]", LIBRARY)


def run(seed, size, shows):
    rng, writer = np.random.default_rng(seed), Writer(seed)
    shape, is_wild = writer.rng.choice(SHAPES[size]), seed % 3 == 0
    dtypes = writer.rng.choices(DTYPES, k=2)

    def spare():
        return drawn(rng, shape, writer.rng.choice(dtypes), is_wild)

    space = {"__file__": __file__, "__name__": "program", "np": np, "show": show, "spare": spare}
    space |= {"lent": [], "lend": LIBRARY["lend"], "write": write, "summed": summed}
    space["KIND"] = "stable" if NEAR else None  # or 0.0 and -0.0 could change places
    space |= {name: spare() for name in writer.names}
    print("program", seed, shape, dtypes)
    for number in range(writer.rng.randrange(3, 16)):
        line = writer.line()
        if shows:
            print(f"line {number}: {line}")
        try:
            exec(compile(line, f"line {number}", "exec"), space)
        except Exception as error:
            print(number, type(error).__name__, error)
    show(*(space[name] for name in writer.names), *space["lent"])


def show_warning(text, kind, file, line, *_):
    if not (NEAR and str(text).endswith(" in reduce")):
        print(kind.__name__, text, file, line)


def compile_at_once():
    """Nothing here runs for long enough to be compiled."""
    compiling = sys.modules["parallel_device.script.compiling"]
    usual = compiling.link_or_defer
    compiling.link_or_defer = lambda loop: usual(loop) and compiling.link([loop])


if __name__ == "__main__":
    first, count, size = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    if "parallel_device.script._window" in sys.modules:
        if "--compile" in sys.argv:
            compile_at_once()
        assert type(np.ones(20_000) + 1) is not np.ndarray
    warnings.simplefilter("always")
    warnings.showwarning = show_warning
    for seed in range(first, first + count):
        run(seed, size, "--show" in sys.argv)
