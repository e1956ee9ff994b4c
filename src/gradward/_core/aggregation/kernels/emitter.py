"""A small writer of vector LLVM IR, in which the CPU kernels are spelt out.

Every kernel is `void run(i64* job)`. Any number of threads call it with the same job, an array of
integers and addresses, and each takes tasks off the counter in `job[0]` until none is left.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

HEADER = ("next_task", "next_slot", "tasks", "span", "width", "rows")
STORED = {torch.float64: "double", torch.float32: "float", torch.float16: "half", torch.bfloat16: "i16"}
_SUFFIX = {"double": "f64", "float": "f32"}

Operand = str | int


@dataclass(frozen=True)
class Machine:
    """What the kernels need to know of a processor."""

    vector_bytes: int
    registers: int
    converts_half: bool


class Emitter:
    """Collects the instructions of one kernel. Values are IR names; vectors have `lanes` lanes."""

    def __init__(self, lanes: int, fields: Sequence[str]) -> None:
        self.lanes = lanes
        self._names = 0
        self._declared: set[str] = set()
        self._stack: list[str] = []
        self._lines: list[str] = []
        self.job = {
            name: self.read("i64", "%job", slot) for slot, name in enumerate((*HEADER, *fields)) if slot > 1
        }

    def source(self) -> str:
        body = "\n".join([*self._stack, *self._lines, "ret void"])
        declared = "\n".join(sorted(self._declared))
        width = '"prefer-vector-width"="512" "min-legal-vector-width"="512"'
        return f"{declared}\ndefine void @run(ptr %job) nounwind {width} {{\n{body}\n}}"

    def _name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def value(self, instruction: str) -> str:
        name = f"%{self._name()}"
        self._lines.append(f"{name} = {instruction}")
        return name

    # Integers and memory

    def integer(self, operation: str, a: Operand, b: Operand) -> str:
        if operation in ("smin", "smax"):
            return self.call(f"llvm.{operation}.i64", "i64", ("i64", a), ("i64", b))
        return self.value(f"{operation} i64 {a}, {b}")

    def pointer(self, address: Operand) -> str:
        return self.value(f"inttoptr i64 {address} to ptr")

    def at(self, kind: str, base: str, offset: Operand) -> str:
        return self.value(f"getelementptr {kind}, ptr {base}, i64 {offset}")

    def read(self, kind: str, base: str, offset: Operand = 0) -> str:
        return self.value(f"load {kind}, ptr {self.at(kind, base, offset)}, align 1")

    def write(self, kind: str, value: str, base: str, offset: Operand = 0) -> None:
        self._lines.append(f"store {kind} {value}, ptr {self.at(kind, base, offset)}, align 1")

    def variable(self, kind: str, count: int = 1) -> str:
        """Stack space, which ends up in registers when every offset into it is a constant."""
        name = f"%{self._name()}"
        self._stack.append(f"{name} = alloca [{count} x {kind}], align 64")
        return name

    def call(self, function: str, result: str, *arguments: tuple[str, Operand], flags: str = "") -> str:
        self._declared.add(f"declare {result} @{function}({', '.join(kind for kind, _ in arguments)})")
        passed = ", ".join(f"{kind} {value}" for kind, value in arguments)
        return self.value(f"call {flags} {result} @{function}({passed})")

    def prefetch(self, pointer: str, ahead: int) -> None:
        self._declared.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        line = self.at("i8", pointer, ahead)
        self._lines.append(f"call void @llvm.prefetch.p0(ptr {line}, i32 0, i32 2, i32 1)")

    def take(self, counter: str) -> str:
        """The next number off a counter that all threads share."""
        return self.value(
            f"atomicrmw add ptr {self.at('i64', '%job', HEADER.index(counter))}, i64 1 monotonic"
        )

    # Control flow

    @contextmanager
    def _while_below(self, top: str, number: str, stop: Operand) -> Iterator[None]:
        body, done = self._name(), self._name()
        more = self.integer("icmp slt", number, stop)
        self._lines += [f"br i1 {more}, label %{body}, label %{done}", f"{body}:"]
        yield
        self._lines += [f"br label %{top}", f"{done}:"]

    def _label(self) -> str:
        name = self._name()
        self._lines += [f"br label %{name}", f"{name}:"]
        return name

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[str]:
        counter = self.variable("i64")
        self.write("i64", str(start), counter)
        top = self._label()
        number = self.read("i64", counter)
        with self._while_below(top, number, stop):
            yield number
            self.write("i64", self.integer("add", number, step), counter)

    @contextmanager
    def tasks(self) -> Iterator[str]:
        top = self._label()
        task = self.take("next_task")
        with self._while_below(top, task, self.job["tasks"]):
            yield task

    def columns_of(self, part: str) -> tuple[str, str]:
        start = self.integer("mul", part, self.job["span"])
        return start, self.integer("smin", self.integer("add", start, self.job["span"]), self.job["width"])

    def inside(self, column: Operand, count: int) -> str:
        """`column`, moved back where `count` values from it would pass the end of the row.

        The last vector of a row overlaps the one before, so no width needs a slow tail.
        """
        return self.integer("smin", column, self.integer("sub", self.job["width"], count))

    def row(self, number: Operand) -> str:
        return self.pointer(self.read("i64", self.pointer(self.job["rows"]), number))

    # Vectors

    def vector(self, kind: str = "double") -> str:
        return f"<{self.lanes} x {kind}>"

    def splat(self, value: Operand, kind: str = "double") -> str:
        vector = self.vector(kind)
        first = self.value(f"insertelement {vector} poison, {kind} {value}, i64 0")
        return self.value(
            f"shufflevector {vector} {first}, {vector} poison, {self.vector('i32')} zeroinitializer"
        )

    def op(self, operation: str, a: str, b: str, kind: str = "double") -> str:
        return self.value(f"{operation} {self.vector(kind)} {a}, {b}")

    def select(self, mask: str, a: str, b: str, kind: str = "double") -> str:
        return self.value(
            f"select {self.vector('i1')} {mask}, {self.vector(kind)} {a}, {self.vector(kind)} {b}"
        )

    def lesser(self, a: str, b: str, kind: str = "double") -> str:
        return self.select(self.op("fcmp olt", a, b, kind), a, b, kind)

    def greater(self, a: str, b: str, kind: str = "double") -> str:
        return self.select(self.op("fcmp ogt", a, b, kind), a, b, kind)

    def fma(self, a: str, b: str, c: str, kind: str = "double") -> str:
        vector = self.vector(kind)
        function = f"llvm.fmuladd.v{self.lanes}{_SUFFIX[kind]}"
        return self.call(function, vector, (vector, a), (vector, b), (vector, c))

    def sum_lanes(self, value: str, kind: str = "double") -> str:
        function = f"llvm.vector.reduce.fadd.v{self.lanes}{_SUFFIX[kind]}"
        return self.call(function, kind, (kind, "-0.0"), (self.vector(kind), value), flags="reassoc")

    def cast(self, operation: str, value: str, source: str, target: str) -> str:
        if source == target:
            return value
        return self.value(f"{operation} {self.vector(source)} {value} to {self.vector(target)}")

    def element(self, dtype: torch.dtype, base: str, column: Operand) -> str:
        return self.at(STORED[dtype], base, column)

    def load(self, dtype: torch.dtype, base: str, column: Operand, kind: str = "double") -> str:
        stored = STORED[dtype]
        value = self.read(self.vector(stored), self.element(dtype, base, column))
        if dtype == torch.bfloat16:
            bits = self.op("shl", self.cast("zext", value, "i16", "i32"), self.splat(16, "i32"), "i32")
            value, stored = self.cast("bitcast", bits, "i32", "float"), "float"
        if dtype == torch.float16:
            value, stored = self.cast("fpext", value, "half", "float"), "float"
        return self.cast("fpext", value, stored, kind)

    def store(self, dtype: torch.dtype, value: str, base: str, column: Operand) -> None:
        """Round a vector of doubles to `dtype`, through float32 as torch does."""
        if dtype != torch.float64:
            value = self.cast("fptrunc", value, "double", "float")
        if dtype == torch.float16:
            # The fence keeps the two roundings apart; merged, they become a call to a runtime library.
            vector = self.vector("float")
            value = self.call(f"llvm.arithmetic.fence.v{self.lanes}f32", vector, (vector, value))
            value = self.cast("fptrunc", value, "float", "half")
        if dtype == torch.bfloat16:
            bits, sixteen = self.cast("bitcast", value, "float", "i32"), self.splat(16, "i32")
            odd = self.op("and", self.op("lshr", bits, sixteen, "i32"), self.splat(1, "i32"), "i32")
            bits = self.op("add", bits, self.op("add", odd, self.splat(0x7FFF, "i32"), "i32"), "i32")
            value = self.cast("trunc", self.op("lshr", bits, sixteen, "i32"), "i32", "i16")
        self.write(self.vector(STORED[dtype]), value, self.element(dtype, base, column))


class Accumulator:
    """Emits a vector variable that a loop updates."""

    def __init__(self, code: Emitter, start: str = "zeroinitializer", kind: str = "double") -> None:
        self._code, self._kind = code, kind
        self._cell = code.variable(code.vector(kind))
        self.set(start)

    def get(self) -> str:
        return self._code.read(self._code.vector(self._kind), self._cell)

    def set(self, value: str) -> None:
        self._code.write(self._code.vector(self._kind), value, self._cell)

    def add_product(self, a: str, b: str) -> None:
        self.set(self._code.fma(a, b, self.get(), self._kind))


class Average:
    """Emits a weighted mean in double precision. See `Mixing` for what `overflow_safe` adds."""

    def __init__(
        self, code: Emitter, divisor: str, overflow_safe: bool, start: str = "zeroinitializer"
    ) -> None:
        self._code, self._divisor, self._careful = code, divisor, overflow_safe
        self._reciprocal = code.splat(code.value(f"fdiv double 1.0, {divisor}"))
        self._sum = Accumulator(code, start)
        if overflow_safe:
            self._divided, self._nan_probe = Accumulator(code), Accumulator(code)
            self._least = Accumulator(code, code.splat("0x7FF0000000000000"))
            self._most = Accumulator(code, code.splat("0xFFF0000000000000"))

    def add(self, value: str, weight: str) -> None:
        code = self._code
        self._sum.add_product(value, weight)
        if self._careful:
            self._divided.add_product(value, code.op("fmul", weight, self._reciprocal))
            self._nan_probe.add_product(value, "zeroinitializer")
            self._least.set(code.lesser(value, self._least.get()))
            self._most.set(code.greater(value, self._most.get()))

    def result(self) -> str:
        code = self._code
        if not self._careful:
            return code.op("fmul", self._sum.get(), self._reciprocal)
        mean = code.op("fdiv", self._sum.get(), code.splat(self._divisor))
        finite = code.op("fcmp oeq", code.op("fsub", mean, mean), "zeroinitializer")
        mean = code.select(finite, mean, self._divided.get())
        mean = code.greater(code.lesser(mean, self._most.get()), self._least.get())
        return code.op("fadd", mean, self._nan_probe.get())
