import os

import pytest

from lanewise.devices.sim.driver import copies, memory, pools
from lanewise.devices.sim.driver.errors import DriverError
from lanewise.devices.sim.driver.pools import Attribute


def test_a_pool_counts_its_bytes_and_keeps_them_until_it_is_trimmed():
    pool = pools.create(1, 0, 1, 0)

    def figures():
        wanted = Attribute.USED_MEM_CURRENT, Attribute.USED_MEM_HIGH, Attribute.RESERVED_MEM_CURRENT
        return [pools.get_attribute(pool, each) for each in wanted]

    pools.set_current_pool(0, pool)
    addresses = pools.allocate(100, 0), pools.allocate(28, 0, pool)
    assert figures() == [128, 128, 32 << 20]
    for address in addresses:
        memory.free_async(address, 0)
    assert figures() == [0, 128, 32 << 20]
    pools.trim(pool, 0)
    pools.set_attribute(pool, Attribute.USED_MEM_HIGH, 0)
    assert figures() == [0, 0, 0]
    with pytest.raises(DriverError, match="USED_MEM_CURRENT cannot be set"):
        pools.set_attribute(pool, Attribute.USED_MEM_CURRENT, 0)
    pools.destroy(pool)
    assert pools.current_pool(0) == pools.default_pool(0)
    with pytest.raises(DriverError, match="default pool cannot be destroyed"):
        pools.destroy(pools.default_pool(0))


def test_hints_are_only_for_managed_memory():
    managed, plain = memory.allocate_managed(64), memory.allocate(64)
    pools.prefetch(managed, 64, -1, 0)
    with pytest.raises(DriverError, match="not in managed memory"):
        pools.prefetch(plain, 64, 0, 0)
    with pytest.raises(DriverError, match="overrun"):
        pools.advise(managed + 1, 64, 3, 0)
    with pytest.raises(DriverError, match="no device 99"):
        pools.advise(managed, 64, 3, 99)
    memory.free(managed), memory.free(plain)


def test_a_pointer_is_imported_only_through_its_own_pool():
    own = [pools.create(1, 1, 1, 0) for _ in range(2)]
    exported = pools.export_pointer(address := pools.allocate(4, 0, own[1]))
    files = [pools.export(pool, 1) for pool in own]
    wrong, right = (pools.import_pool(file, 1) for file in files)
    with pytest.raises(DriverError, match="from another pool"):
        pools.import_pointer(wrong, exported)
    imported = pools.import_pointer(right, exported)
    copies.span(address, 4).bytes[:] = 7
    assert copies.span(imported, 4).bytes.tolist() == [7] * 4
    for file, pointer in zip(files, (imported, address), strict=True):
        os.close(file)
        pools.free(pointer, 0)
