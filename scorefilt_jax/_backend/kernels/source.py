"""CUDA source for a time loop: a thread for each series, and a variable for each number."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from scorefilt_jax._backend.jaxprs import Listing
from scorefilt_jax._backend.kernels import operations, random
from scorefilt_jax._backend.kernels.operations import UnsupportedError, c_type, literals

NAME = "time_loop"
# A longer step compiles slowly, and has enough work in its matrices for XLA's own kernels.
# A call of exp or the like grows into many.
MOST_STATEMENTS, STATEMENTS_A_CALL = 16_000, 40
# Short steps are unrolled to about this many statements, so that their rows are fetched early.
UNROLLED_STATEMENTS, MOST_UNROLLED = 600, 16

Entries = np.ndarray  # a C name or constant for each entry of an array


class Writer:
    """Translates JAX programs into C statements."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        # Compilers neither share nor move out of a loop a function that branches, as exp does.
        self.before_loop: list[str] = []
        self._named: dict[str, str] = {}
        self._changing: set[str] = set()
        self._weight = 0

    @property
    def count(self) -> int:
        return len(self.lines) + len(self.before_loop)

    def write(self, line: str, before_loop: bool = False) -> None:
        self._weight += STATEMENTS_A_CALL if operations.CALL.search(line) else 1
        if self._weight > MOST_STATEMENTS:
            raise UnsupportedError("a step this long")
        (self.before_loop if before_loop else self.lines).append(line)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        outside = dict(self._named)
        self.write(head + " {")
        yield
        self.write("}")
        self._named = outside

    def compute(self, formula: str, dtype: Any, *operands: Any) -> Entries:
        """Variables that hold ``formula`` of the operands, entry by entry."""
        kind, operands = c_type(dtype), tuple(np.broadcast_arrays(*operands))
        names = np.empty(operands[0].shape, object)
        for place in np.ndindex(names.shape):
            entries = [operand[place] for operand in operands]
            value = f"({kind})({formula.format(*entries, T=kind)})"
            if value not in self._named and self._changing.isdisjoint(entries):
                self._named[value] = f"v{self.count}"
                self.write(f"{kind} v{self.count} = {value};", before_loop=True)
            elif value not in self._named:
                self._named[value] = self._declare(kind, value)
            names[place] = self._named[value]
        return names

    def _declare(self, kind: str, value: str) -> str:
        name = f"v{self.count}"
        self._changing.add(name)
        self.write(f"{kind} {name} = {value};")
        return name

    def copies(self, values: Sequence[Entries], variables: Sequence[Any]) -> list[Entries]:
        """New variables, which may be assigned to."""
        declare = np.vectorize(self._declare, [object])
        pairs = zip(values, variables, strict=True)
        return [declare(c_type(variable.aval.dtype), value) for value, variable in pairs]

    def assign(self, targets: Sequence[Entries], values: Any, variables: Sequence[Any]) -> None:
        # One of the values may be another of the targets.
        for target, value in zip(targets, self.copies(values, variables), strict=True):
            for name, entry in zip(target.flat, value.flat, strict=True):
                self.write(f"{name} = {entry};")

    def run(self, program: Any, arguments: Sequence[Entries]) -> list[Entries]:
        """Write a jaxpr's statements, and return its results."""
        listing = Listing.of(program)
        known = {n: literals(value, listing.types[n].dtype) for n, value in listing.known.items()}
        known.update(enumerate(arguments))
        for equation, inputs, outputs in listing.operations:
            results = self._apply(equation, [known[number] for number in inputs])
            results = results if isinstance(results, list) else [results]
            for number, result in zip(outputs, results, strict=True):
                known[number] = np.asarray(result, object).reshape(listing.types[number].shape)
        return [known[number] for number in listing.results]

    def _apply(self, equation: Any, operands: list[Entries]) -> Any:
        name, params, results = equation.primitive.name, equation.params, equation.outvars
        if name in operations.REARRANGEMENTS:
            return operations.rearranged(name, operands, params)
        match name:
            case "while":
                return self._while(operands, results, **params)
            case "scan":
                return self._scan(operands, equation)
            case "cond":
                return self._cond(operands, results, params["branches"])
        regrouped = name == "bitcast_convert_type" and operands[0].shape != results[0].aval.shape
        if len(results) != 1 or regrouped:
            raise UnsupportedError(name)

        dtype = results[0].aval.dtype
        if formula := operations.formula(name, params, len(operands), dtype):
            return self.compute(formula, dtype, *operands)
        if found := random.translation(name, params, operands):
            return self.compute(found[0], dtype, *found[1:])
        if name in operations.REDUCTIONS:
            return self._reduce(name, operands[0], params["axes"], dtype)
        match name:
            case "dot_general":
                factors = operations.paired(operands[0], operands[1], params["dimension_numbers"])
                return self._reduce(
                    "reduce_sum", self.compute("{0} * {1}", dtype, *factors), [-1], dtype
                )
            case "argmax" | "argmin":
                return self._extreme(operands[0], params["axes"][0], name, equation)
            case "dynamic_slice":
                return self._dynamic_slice(operands[0], operands[1:], params["slice_sizes"], dtype)
        raise UnsupportedError(name)

    def _reduce(self, name: str, array: Entries, axes: Any, dtype: Any) -> Entries:
        operation, identity = operations.REDUCTIONS[name]
        array = np.moveaxis(array, axes, range(len(axes)))
        shape = array.shape[len(axes) :]
        terms = array.reshape(math.prod(array.shape[: len(axes)]), math.prod(shape))
        total = terms[0] if len(terms) else literals(np.full(terms.shape[1], identity), dtype)
        for term in terms[1:]:
            total = self.compute(
                str(operations.formula(operation, {}, 2, dtype)), dtype, total, term
            )
        return total.reshape(shape)

    def _extreme(self, array: Entries, axis: int, name: str, equation: Any) -> Entries:
        dtype, index_type = equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype
        array, sign = np.moveaxis(array, axis, 0), ">" if name == "argmax" else "<"
        best, place = array[0], literals(np.zeros(array.shape[1:]), index_type)
        for k in range(1, len(array)):
            # The first NaN wins, as it does in NumPy.
            wins = self.compute(f"{{1}} == {{1}} && !({{1}} {sign}= {{0}})", "bool", array[k], best)
            best = self.compute("{0} ? {1} : {2}", dtype, wins, array[k], best)
            place = self.compute(f"{{0}} ? {k} : {{1}}", index_type, wins, place)
        return place

    def _dynamic_slice(self, array: Entries, starts: Any, sizes: Any, dtype: Any) -> Entries:
        """Variables cannot be indexed, so each possible start is tried in turn."""
        for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
            window = array.take(range(size), axis)
            for k in range(1, array.shape[axis] - size + 1):
                later = array.take(range(k, k + size), axis)
                window = self.compute(f"{{0}} >= {k} ? {{1}} : {{2}}", dtype, start, later, window)
            array = window
        return array

    def _while(
        self,
        operands: list[Entries],
        results: Any,
        cond_nconsts: int,
        cond_jaxpr: Any,
        body_nconsts: int,
        body_jaxpr: Any,
    ) -> list[Entries]:
        count = cond_nconsts + body_nconsts
        state = self.copies(operands[count:], results)
        with self.block("while (true)"):
            going = self.run(cond_jaxpr, operands[:cond_nconsts] + state)[0]
            # Under vmap the test is an array, and each entry of the state follows its own.
            self.write(f"if (!({' || '.join(going.flat)})) break;")
            following = self.run(body_jaxpr, operands[cond_nconsts:count] + state)
            if going.ndim:
                following = [
                    self.compute("{0} ? {1} : {2}", result.aval.dtype, going.T, new.T, old.T).T
                    for new, old, result in zip(following, state, results, strict=True)
                ]
            self.assign(state, following, results)
        return state

    def _scan(self, operands: list[Entries], equation: Any) -> list[Entries]:
        """A short loop inside the step."""
        step, length, results = (
            equation.params["jaxpr"],
            equation.params["length"],
            equation.outvars,
        )
        # JAX's versions count these differently, but rows always have one axis more outside.
        n_rows = sum(a.ndim > b.ndim for a, b in zip(operands, step.in_avals, strict=True))
        n_states = sum(a.aval.ndim == b.ndim for a, b in zip(results, step.out_avals, strict=True))
        end = len(operands) - n_rows
        constants, state = operands[: end - n_states], operands[end - n_states : end]
        if not n_rows and n_states == len(results):
            state, turn = self.copies(state, results), f"i{self.count}"
            with self.block(f"for (int {turn} = 0; {turn} < {length}; ++{turn})"):
                self.assign(state, self.run(step, constants + state), results)
            return state
        stacks = [np.empty(result.aval.shape, object) for result in results[n_states:]]
        for k in range(length)[:: -1 if equation.params["reverse"] else 1]:
            outputs = self.run(step, constants + state + [rows[k, ...] for rows in operands[end:]])
            state = outputs[:n_states]
            for stack, output in zip(stacks, outputs[n_states:], strict=True):
                stack[k, ...] = output
        return state + stacks

    def _cond(self, operands: list[Entries], results: Any, branches: Any) -> list[Entries]:
        targets = self.copies([np.full(r.aval.shape, "0", object) for r in results], results)
        for k, branch in enumerate(branches):
            with self.block(f"if ({operands[0].item()} == {k})"):
                self.assign(targets, self.run(branch, operands[1:]), results)
        return targets


def kernel(
    step: Any, n_constants: int, n_states: int, reverse: bool, mapped: Sequence[Sequence[bool]]
) -> str:
    """The source of a kernel that scans the jaxpr ``step``.

    Its arguments are the sizes (rows, then each batch axis), the step's inputs and its outputs,
    less those that are empty. Each is laid out as (row, entry, batch axes), so that neighbouring
    threads read neighbours. ``mapped`` says which batch axes each input has. Given a negative
    number of rows, it touches no other argument.
    """
    writer, levels, end = Writer(), range(len(mapped[0])), n_constants + n_states
    arrays = [*step.invars, *step.outvars]
    mapped = [*mapped, *[[True] * len(levels)] * len(step.outvars)]

    def cells(k: int, row: str) -> Entries:
        aval = arrays[k].aval
        if aval.size > MOST_STATEMENTS:
            raise UnsupportedError("an array this large")
        places = [
            f"a{k}[({row} * {aval.size} + {e}) * stride{k} + lane{k}]" for e in range(aval.size)
        ]
        return np.array(places, object).reshape(aval.shape)

    def load(which: range, row: str) -> list[Entries]:
        return writer.copies([cells(k, row) for k in which], arrays[which.start : which.stop])

    def store(first: int, values: Sequence[Entries], row: str) -> None:
        which = range(len(step.invars) + first, len(step.invars) + first + len(values))
        writer.assign([cells(k, row) for k in which], values, arrays[which.start : which.stop])

    writer.write("long long rows = sizes[0], rest = blockIdx.x * 1LL * blockDim.x + threadIdx.x;")
    writer.write("if (rows < 0) return;")
    for level in reversed(levels):
        writer.write(f"long long size{level} = sizes[{level + 1}], at{level} = rest % size{level};")
        writer.write(f"rest /= size{level};")
    writer.write("if (rest) return;")
    for k, axes in enumerate(mapped):
        lane, stride = "0", "1"
        for level in np.flatnonzero(axes).tolist():
            lane, stride = f"({lane}) * size{level} + at{level}", f"{stride} * size{level}"
        writer.write(f"long long lane{k} = {lane}, stride{k} = {stride};")

    setup, writer.lines = writer.lines, []
    constants = [
        writer.compute("{0}", arrays[k].aval.dtype, cells(k, "0")) for k in range(n_constants)
    ]
    state = load(range(n_constants, end), "0")
    head = len(writer.lines)
    with writer.block("for (long long turn = 0; turn < rows; ++turn)"):
        writer.write(f"long long row = {'rows - 1 - turn' if reverse else 'turn'};")
        outputs = writer.run(step, constants + state + load(range(end, len(step.invars)), "row"))
        store(n_states, outputs[n_states:], "row")
        writer.assign(state, outputs[:n_states], step.outvars[:n_states])
    unroll = np.clip(UNROLLED_STATEMENTS // (len(writer.lines) - head), 1, MOST_UNROLLED)
    writer.lines.insert(head, f"#pragma unroll {unroll}")
    store(0, state, "0")

    parameters = ["const int* __restrict__ sizes"] + [
        f"{'const ' * (k < len(step.invars))}{c_type(array.aval.dtype)}* __restrict__ a{k}"
        for k, array in enumerate(arrays)
        if array.aval.size
    ]
    signature = f'extern "C" __global__ void {NAME}({", ".join(parameters)}) {{'
    return "\n".join(
        [
            operations.PRELUDE,
            random.PRELUDE,
            signature,
            *setup,
            *writer.before_loop,
            *writer.lines,
            "}\n",
        ]
    )
