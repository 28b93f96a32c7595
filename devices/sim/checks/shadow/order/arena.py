"""Native: memory that lasts as long as a `Timeline`, and a hash table of entries in it."""

from lanewise.devices.sim.checks.shadow.state import Timeline
from lanewise.devices.sim.native.intrinsics import aligned_alloc, fetch_or, free, lowest_bit, memset
from lanewise.devices.sim.native.structs import Struct, Words
from lanewise.devices.sim.native.translate import out_of_line
from lanewise.devices.sim.runtime import state as s
from lanewise.devices.sim.runtime.state import Launch

LINE = 64
_REGION = 1 << 16
_FIRST_BUCKETS = 256
# The keys of a cell's entries. The others are those of `flags`, and are not negative.
MBARRIER, CROWD, FIRST_STORE = -1, -2, -3


class Entry(Struct):
    """The start of something that is kept for a cell. The whole takes one `LINE`."""

    next: "Entry"
    place: int
    key: int


def take(timeline: Timeline, size: int) -> int:
    """Return `size` bytes, which must be a power of two. If there are none, end the launch."""
    piece = timeline.spare[lowest_bit(size)]
    if not piece:
        return take_new(timeline, size)
    timeline.spare[lowest_bit(size)] = Words(piece)[0]
    return piece


@out_of_line
def take_new(timeline: Timeline, size: int) -> int:
    if timeline.unused + size > timeline.end:
        room = max(size, _REGION) + LINE
        region = aligned_alloc(LINE, room)
        if not region:
            if not fetch_or(timeline.launch, s.FAILED):
                Launch(timeline.launch).failure = s.NO_HOST_MEMORY
            return 0
        Words(region)[0] = timeline.regions
        timeline.regions = region
        timeline.unused = region + LINE
        timeline.end = region + room
    timeline.unused += size
    return timeline.unused - size


def give_back(timeline: Timeline, piece: int, size: int) -> None:
    if piece:
        Words(piece)[0] = timeline.spare[lowest_bit(size)]
        timeline.spare[lowest_bit(size)] = piece


def free_all(timeline: Timeline) -> None:
    while timeline.regions:
        region = timeline.regions
        timeline.regions = Words(region)[0]
        free(region)


def bucket_of(timeline: Timeline, place: int, key: int) -> int:
    return (place + key * 0x9E3779B1) * 0x2545F4914F6CDD1D >> 32 & timeline.bucket_count - 1


def find(timeline: Timeline, place: int, key: int) -> Entry:
    """Return an entry, or null."""
    if not timeline.bucket_count:
        return Entry(0)
    entry = Entry(timeline.buckets[bucket_of(timeline, place, key)])
    while entry and (entry.place != place or entry.key != key):
        entry = entry.next
    return entry


@out_of_line
def find_or_add(timeline: Timeline, place: int, key: int) -> Entry:
    """Return an entry, whose own fields are zero if it is new. It is null if memory has run out."""
    entry = find(timeline, place, key)
    if entry or (timeline.entry_count == timeline.bucket_count and not grow(timeline)):
        return entry
    entry = Entry(take(timeline, LINE))
    if entry:
        memset(entry.address, 0, LINE)
        entry.place = place
        entry.key = key
        link(timeline, entry)
        timeline.entry_count += 1
    return entry


def link(timeline: Timeline, entry: Entry) -> None:
    bucket = bucket_of(timeline, entry.place, entry.key)
    entry.next = Entry(timeline.buckets[bucket])
    timeline.buckets[bucket] = entry.address


def grow(timeline: Timeline) -> bool:
    old = timeline.buckets
    count = timeline.bucket_count
    size = 8 * max(2 * count, _FIRST_BUCKETS)
    larger = take(timeline, size)
    if not larger:
        return False
    memset(larger, 0, size)
    timeline.buckets = Words(larger)
    timeline.bucket_count = size >> 3
    for bucket in range(count):
        entry = Entry(old[bucket])
        while entry:
            following = entry.next
            link(timeline, entry)
            entry = following
    give_back(timeline, old.address, 8 * count)
    return True
