"""What the detectors keep of memory, of instructions and of the access in hand."""

from rotadj_emulator._runtime.records import U4, Pointer, Record
from rotadj_emulator._runtime.rows import Lanes32


class Shadow(Record):
    """The race detectors' records of one array, with an entry for each cell of `2**shift` bytes.

    A table's address is that of the cell at address 0, or 0 if there is no such table.
    """

    shift: int
    stores: int
    """Four planes: the stamps of a plain store, of the latest repeat of its value and of the access
    before them; and a mask of the lanes that have repeated it, in that repeat's warp."""
    atomics: int
    """Two planes of stamps for atomic writes: the oldest that is unordered, and the newest."""
    loads: int
    """The same two planes for loads."""
    plane: int
    """The bytes from one plane to the next. Most second planes are never touched."""
    touched: int
    """A byte with each cell's modes, for races between streams."""
    runs: int
    """If the array is only read, a byte that stands for each 32 of those, which is quicker."""
    modes: int
    """All the modes in which the kernel may access the array."""
    has_flags: int
    """Whether the kernel might observe an atomic write here."""
    has_scopes: int
    """Whether two atomics might race here, since one is only for its block or cluster."""
    has_repeats: int
    has_later_loads: int
    has_bulk: int
    """Whether any stamp is of a bulk copy or a `wgmma`."""
    stored: int
    updated: int
    loaded: int
    """The times of the latest plain store, atomic write and load."""
    logged: int
    """The `AccessLog.serial` at which an access to the array was last logged."""
    log_start: int
    log_stop: int
    """The addresses round all those logged accesses."""


class Extent(Record):
    """A range of memory that accesses of one origin may touch, with the detectors' records."""

    start: int
    stop: int
    origin: int
    """The index, in the kernel's `uses`, of the pointers that may touch it."""
    written: int
    """The address of a flag for each byte, or 0 if all are initialised."""
    is_shared: int
    is_constant: int
    shadow: Pointer[Shadow]
    written_to: int
    """An address up to which all flags are known to be set."""
    following: Pointer["Extent"]
    """The next extent in its list, if any."""


class Site(Record):
    """An instruction that the sanitizer watches."""

    access: int
    """What the instruction does to memory, in bits such as `READS` and `ATOMIC`."""
    size: int
    is_windowed: int
    """Whether its lanes give 32-bit offsets into shared memory, and not whole addresses."""
    needed: int
    """A bit for each byte of a load that the kernel computes with."""
    origin: int
    """The index, in the kernel's `uses`, of where its pointer may come from."""
    mode: int
    """The bit that the access sets in an extent's `touched`."""
    bit: int
    """The bit that stands for this site, if it is a barrier for the whole block."""
    beyond: int
    """The bits of the barriers that the site comes after."""
    is_aligned: int
    """Whether all threads must wait at this very barrier."""
    extent: Pointer[Extent]
    """The extent that the site last touched, if any."""
    reported: int
    """A bit for each `Request` that the site has reported in this launch."""


class Clocks(Record):
    """The heap in which a launch keeps its vector clocks. See `clocks.py`."""

    is_on: int
    depth: int
    """The number of digits in an actor's key."""
    nodes: int
    spare: int
    """The address of the second heap, which a collection swaps with `nodes`."""
    capacity: int
    count: int
    limit: int
    """The `count` of nodes past which garbage is collected."""
    budget: int
    """The steps that the join in hand may still take."""
    memo: int
    flags: int
    """The address of the table of locations that carry a release."""
    has_flags: int
    has_async: int
    """Whether any asynchronous operation has left a stamp. Until then, no wait needs a clock."""


class Signature(Record):
    """Whom the race detector charges with the access in hand."""

    block: int
    phase: int
    kind: int
    """The kind of `Actor`."""
    actor: int
    """That kind times `MOST_THREADS`, plus the actor's number in the block."""
    site: int
    access: int
    since: int
    """The time since which all stamps have been of this block."""


class Epoch(Record):
    """A range of times whose stamps are all of one block, in one phase."""

    start: int
    block: U4
    phase: U4


class Epochs(Record):
    """The table of a launch's epochs, in the order of their times."""

    table: Pointer[list[Epoch]]
    count: int
    capacity: int


class Reach(Record):
    """Where the lanes of the access in hand go."""

    offsets: Lanes32
    """Each lane's signed distance from `first`."""
    first: int
    """The address of the lowest lane."""
    is_run: int
    """Whether the lanes are neighbours, and so are their bytes."""
    start: int
    stop: int


class Sight(Record):
    """What the filter knows of order, as the lowest stamp of each of these times."""

    since: int
    """An earlier stamp is of another launch, or of another block's shared memory."""
    dead: int
    """An earlier stamp is ordered before any access that is still to come."""
    started: int
    alone: int
    """A later stamp is of the running block."""
    barrier: int
    synced: int
    copies: int
    learned: int


class AccessLog(Record):
    """The accesses to shared memory that have yet to be stamped. See `sweeps.py`."""

    entries: int
    count: int
    serial: int


class Report(Record):
    """What native code tells Python."""

    request: int
    site: int
    address: int
    size: int
    other_actor: int
    other_block: int
    other_site: int
