"""A kernel, with the functions that it calls, as a table of handlers and their arguments."""

from array import array
from collections.abc import Iterator, Set

from rotadj_emulator._compiler.allocation import Lives, Rows
from rotadj_emulator._compiler.basic_blocks import BasicBlock, Routine, placed
from rotadj_emulator._compiler.forms import Access, Is, Leaf
from rotadj_emulator._compiler.program import Logged, Program, Site
from rotadj_emulator._compiler.statements import Shaper, Statement, Unit
from rotadj_emulator._compiler.undefined import Undefined
from rotadj_emulator._errors import NotEmulatedError
from rotadj_emulator._ptx.body import Instruction, Negated, Operand, leaves, made, negated
from rotadj_emulator._ptx.declarations import B32, Immediate, Variable, pattern_of, register
from rotadj_emulator._ptx.flow import Flow, closure, live_words
from rotadj_emulator._ptx.module import Function
from rotadj_emulator._runtime.records import offset_of
from rotadj_emulator._runtime.rows import ALL
from rotadj_emulator._runtime.stamps import SITE_BITS
from rotadj_emulator._runtime.state import MOST_LOCAL_BYTES, ROWS, Warp

MOST_SITES = 2**SITE_BITS
_NEVER = offset_of(Warp.dtype, "never")


def translate(unit: Unit) -> Program:
    program, variant, rows = unit.program, unit.variant, Rows()
    returns = {body.function: register(B32) for body in unit.bodies}
    routines = {body.function: Routine(unit, body, returns) for body in unit.bodies}
    signatures = [v for each in list(routines)[1:] for v in (*each.results, *each.parameters)]
    fixed = dict.fromkeys([*signatures, *returns.values()]).keys()
    callees = {f: {block.callee for block in routines[f].blocks if block.callee} for f in routines}
    reached = {each: closure(callees[each], callees.__getitem__) for each in routines}
    # Lanes in a call must run before those that wait for them after it, so callees come first.
    order = sorted(routines, key=lambda each: len(reached[each] | {each}))
    functions = [_PlacedRoutine(unit, routines, each) for each in order]
    lives = [each.lives(fixed, variant.follows_undefined) for each in functions]
    for function, live in zip(functions, lives, strict=True):
        for variable in live.at(function.entry):
            rows.keep(variable)
        kept = [returns[function.function], *function.function.parameters]
        returning = {each for each in routines if function.function in reached[each]}
        function.spill_round(returning, live, kept)
    program.blank_bytes = rows.end - ROWS
    for variable in fixed:
        rows.keep(variable)
    for live in lives:
        rows.share(live)
    for function in functions * variant.records:
        function.record(program.logged)
    _write_table(unit, dict(pair for each in functions for pair in each.blocks.items()), rows)
    program.entry, program.warp_bytes = next(iter(routines.values())).blocks[0].position, rows.end
    is_recursive = any(each in reached[each] for each in routines)
    frames = sum(each.frame_bytes for each in routines.values()) + 64
    program.local_stride = MOST_LOCAL_BYTES if is_recursive else min(frames, MOST_LOCAL_BYTES)
    program.registers = max(max(live_words(body)) for body in unit.bodies)
    return program


class _PlacedRoutine:
    """The statements of one function's blocks, in the table's order."""

    def __init__(self, unit: Unit, routines: dict[Function, Routine], function: Function) -> None:
        routine, marks = routines[function], unit.program.marks
        self.function, self.entry = function, routine.blocks[0]
        self._statement = Shaper(unit, routine.body, routine.locals).statement
        order = placed(routine.blocks)
        rank = {block: number for number, block in enumerate(order)}
        marks += (block.lines for block in routine.blocks if block not in rank)
        self.blocks: dict[BasicBlock, list[Statement]] = {}
        for block, after in zip(order, [*order[1:], None], strict=True):
            ways = [(block.guard, block.target), (None, block.following)]
            if block.guard and block.target is after and block.following is not after:
                ways = [(negated(block.guard), block.following)]
            instructions = [made("$enter", Immediate(len(marks))), *block.instructions, *block.call]
            marks.append(block.lines)
            if block.callee:
                instructions.append(made("$branch.back", routines[block.callee].blocks[0]))
            for guard, target in ways * (not block.callee):
                if target and (guard or target is not after):
                    is_back = rank[target] <= rank[block]
                    instructions.append(made("$branch" + ".back" * is_back, target))
                    instructions[-1].guard, instructions[-1].lines = guard, block.branch_lines
            self.blocks[block] = list(map(self._statement, instructions))

    def lives(self, fixed: Set[Variable], follows_undefined: bool) -> Lives:
        """The lives of the registers, with any that it takes to follow undefined values."""
        lives = Lives(self.blocks, fixed)
        undefined = follows_undefined and Undefined(self.blocks, lives.at(self.entry))
        has_grown = undefined and undefined.follow(self._statement)
        return Lives(self.blocks, fixed) if has_grown else lives

    def record(self, logged: list[Logged]) -> None:
        """Record each result straight after its instruction, before its row can be reused."""

        def records(statement: Statement) -> Iterator[Statement]:
            instruction, accesses = statement.instruction, any(s.size for s in statement.form.sites)
            yield statement
            if instruction.number < 0 and instruction.opcode != "$pass":
                return
            for n, each in enumerate(statement.writes or [None] * accesses):
                step, row = Immediate(len(logged)), [each] if each and each.space == "reg" else []
                yield self._statement(made("$record", step, *row, like=instruction))
                logged.append(Logged(instruction, each, n, statement.reads))

        for statements in self.blocks.values():
            statements[:] = [each for statement in statements for each in records(statement)]

    def spill_round(self, callees: set[Function], lives: Lives, kept: list[Variable]) -> None:
        """Save what is alive round the calls that may come back here, and use the same rows."""
        for block, statements in self.blocks.items():
            if block.callee in callees and block.following:
                variables = lives.at(block.following) + kept
                at, call = -1 - len(block.call), block.call[-1]
                saves = [made("$spill", each, like=call) for each in variables]
                statements[at:at] = map(self._statement, saves)
                restores = [made("$unspill", each) for each in reversed(variables)]
                self.blocks[block.following][1:1] = map(self._statement, restores)


def _write_table(unit: Unit, blocks: dict[BasicBlock, list[Statement]], rows: Rows) -> None:
    """Give the program its entries, as 32-bit words, and its sites."""
    program, offsets, words = unit.program, rows.offsets, list[int]()
    labels, sites = [], {}
    for block, statements in blocks.items():
        block.position = 4 * len(words)
        for instruction, form, values in statements:
            first_site, guard = len(program.sites), (_NEVER, ALL)
            program.sites += [_site(unit, instruction, each, values) for each in form.sites]
            if len(form.sites) == 1:
                sites[instruction] = program.sites[-1]
            if condition := instruction.guard:
                guard = offsets[instruction.predicate], ALL * isinstance(condition, Negated)
            for symbol, arguments in form.handlers.items():
                start = len(words)
                program.handlers.setdefault(symbol, (form, []))[1].append(start // 2)
                words += 0, 0, *guard
                for what, leaf, type in arguments:
                    if what is Is.ROW:
                        words.append(offsets[values[leaf]])
                    elif what is Is.NUMBER:
                        number = pattern_of(values[leaf], type)
                        words += (number >> shift & ALL for shift in range(0, type.bits, 32))
                    elif what is Is.LABEL:
                        labels.append((len(words), start, values[leaf]))
                        words.append(0)
                    else:
                        words.append(first_site if what is Is.SITE else instruction.number & ALL)
                words += [0] * (len(words) % 2)
    if len(program.sites) > MOST_SITES:
        raise NotEmulatedError(f"a kernel with over {MOST_SITES} memory instructions")
    for place, entry, label in labels:
        words[place] = label.position - 4 * entry & ALL
    program.table = array("I", words).tobytes()
    _relate_to_barriers(unit, sites)


def _site(unit: Unit, instruction: Instruction, access: Access, values: list[Operand]) -> Site:
    name, lines = instruction.name.lstrip("$"), instruction.lines
    site = Site(**vars(access), instruction=name, lines=lines, number=instruction.number)
    if access.size:  # Any leaf but a register's tells its origin by its space.
        base = leaves(access.pointer)[0]
        pointer = values[base.index] if isinstance(base, Leaf) and base.space == "reg" else base
        site.origins = unit.provenance.of(pointer, access.space)
    return site


def _relate_to_barriers(unit: Unit, sites: dict[Instruction, Site]) -> None:
    """Give each block-wide barrier a bit, and note it in the accesses that come after it."""
    number = 0
    for body in unit.bodies:
        found = {n: sites[each] for n, each in enumerate(body.instructions) if each in sites}
        if barriers := [n for n, site in found.items() if site.bit]:
            for site, bits in zip(found.values(), Flow(body).beyond(barriers, found), strict=True):
                site.beyond = bits << number & 2**62 - 1
        for position in barriers:
            # Barriers past the 62nd share a last bit, which no access has.
            found[position].bit, number = 1 << min(number, 62), number + 1
