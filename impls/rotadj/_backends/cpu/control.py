"""The branches and loops of staged code."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from llvmlite import ir

from rotadj._backends.cpu.vectors import Value


class Variable:
    """A place for a value that a staged loop or `when` changes."""

    def __init__(self, first: Value) -> None:
        self._builder = first.builder
        with self._builder.goto_entry_block():
            self._place = self._builder.alloca(first.raw.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._place))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.raw, self._place)


def barrier(builder: ir.IRBuilder, clobbers: Value | None = None) -> None:
    """Emit an empty statement that LLVM must keep in its place.

    What is stored at the address that it `clobbers` is loaded anew after it.
    """
    words, rule = ([], "") if clobbers is None else ([clobbers.raw], "r,~{memory}")
    builder.asm(ir.FunctionType(ir.VoidType(), [w.type for w in words]), "", rule, words, True)


def opaque(word: Value) -> Value:
    """An integer whose origin LLVM cannot see, and so cannot load or compute in another way."""
    kind = ir.FunctionType(word.element, [word.element])
    return word.wrap(word.builder.asm(kind, "", "=r,0", [word.raw], False))


def when(condition: Value) -> AbstractContextManager[None]:
    """The staged `if`."""
    return condition.builder.if_then(condition.raw)


def anywhere(mask: Value) -> Value:
    """Whether any lane of a mask is true."""
    return mask.wrap(mask.builder.bitcast(mask.raw, ir.IntType(mask.width))) != 0


def either(condition: Value, usual: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
    """The staged `usual() if condition else otherwise()`."""
    builder, results = condition.builder, []
    with builder.if_else(condition.raw, likely=True) as branches:
        for branch, make in zip(branches, (usual, otherwise), strict=True):
            with branch:
                results.append((make().raw, builder.block))
    merged = builder.phi(results[0][0].type)
    for result in results:
        merged.add_incoming(*result)
    return condition.wrap(merged)


@contextmanager
def loop_while(condition: Callable[[], Value], builder: ir.IRBuilder) -> Iterator[None]:
    """The staged `while`."""
    head, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    builder.cbranch(condition().raw, body, end)
    builder.position_at_end(body)
    yield
    builder.branch(head)
    builder.position_at_end(end)


@contextmanager
def loop(start: Value | int, stop: Value, step: int = 1) -> Iterator[Value]:
    """The staged `for` over a range."""
    builder, counter = stop.builder, Variable(stop.like(start))
    with loop_while(lambda: counter.value < stop, builder):
        index = counter.value
        yield index
        barrier(builder)  # Or the loop would be unrolled, or turned into a call to memcpy.
        counter.value = index.wrap(builder.add(index.raw, index.like(step).raw, flags=["nsw"]))
