// The `init` check of a program's host code.
//
// With -fsanitize=thread, the host compiler calls a function before each access to memory. This
// file defines those functions in place of ThreadSanitizer's library. Unwritten bytes from a device
// hold FILLER, which is defined before this text, so only a load of that is worth telling Python.

#include <stdint.h>
#include <string.h>

#define HOOK __attribute__((weak))

int lanewise_call(const char* name, void* arguments);
void lanewise_defer(const char* name, void* arguments, size_t size);

HOOK void __tsan_init(void) { lanewise_defer("watch_host_reads", "", 0); }

// Python hears of each place in the code once, since a loop may load millions of such values.
static __attribute__((noinline)) void tell(const void* address, uintptr_t place) {
  static uintptr_t told[251];
  if (__atomic_exchange_n(&told[place % 251], place, __ATOMIC_RELAXED) != place)
    lanewise_call("host_read", &address);
}

static inline int is_filler(uintptr_t address) {
  uint32_t word;
  memcpy(&word, (const void*)(address & ~(uintptr_t)3), sizeof word);
  return word == FILLER;
}

// A load that is partly written may be the copy of a struct, and so may a wider one.
#define READ(name, size)                                                      \
  HOOK void name(const void* at) {                                            \
    if (size <= 8 && is_filler((uintptr_t)at) && is_filler((uintptr_t)at + size - 1)) \
      tell(at, (uintptr_t)__builtin_return_address(0));                       \
  }
#define IGNORED(name) HOOK void name(void) {}
#define ACCESSES(size)                    \
  READ(__tsan_read##size, size)           \
  READ(__tsan_unaligned_read##size, size) \
  IGNORED(__tsan_write##size)             \
  IGNORED(__tsan_unaligned_write##size)

ACCESSES(1) ACCESSES(2) ACCESSES(4) ACCESSES(8) ACCESSES(16)
IGNORED(__tsan_read_range) IGNORED(__tsan_write_range)
IGNORED(__tsan_func_entry) IGNORED(__tsan_func_exit)
IGNORED(__tsan_vptr_read) IGNORED(__tsan_vptr_update)
// libstdc++ calls these in std::atomic<std::shared_ptr>.
IGNORED(__tsan_mutex_destroy) IGNORED(__tsan_mutex_pre_signal) IGNORED(__tsan_mutex_post_signal)
IGNORED(__tsan_mutex_pre_lock) IGNORED(__tsan_mutex_post_lock)
IGNORED(__tsan_mutex_pre_unlock) IGNORED(__tsan_mutex_post_unlock)

// The compiler leaves all that follows to the library.

HOOK void* __tsan_memcpy(void* to, const void* from, size_t n) { return memcpy(to, from, n); }
HOOK void* __tsan_memmove(void* to, const void* from, size_t n) { return memmove(to, from, n); }
HOOK void* __tsan_memset(void* to, int byte, size_t n) { return memset(to, byte, n); }
HOOK void __tsan_atomic_thread_fence(void) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
IGNORED(__tsan_atomic_signal_fence)

#define UPDATE(bits, T, name, result)                                \
  HOOK T __tsan_atomic##bits##_##name(T* at, T value) {              \
    T old = 0, seen;                                                 \
    while ((seen = swap##bits(at, old, result)) != old) old = seen;  \
    return old;                                                      \
  }
#define COMPARE(bits, T, name)                                       \
  HOOK int __tsan_atomic##bits##_##name(T* at, T* expected, T value) { \
    T wanted = *expected, seen = swap##bits(at, wanted, value);      \
    if (seen != wanted) *expected = seen;                            \
    return seen == wanted;                                           \
  }
#define ATOMICS(bits, T, load)                                       \
  HOOK T __tsan_atomic##bits##_load(T* at) { return load; }          \
  HOOK T __tsan_atomic##bits##_compare_exchange_val(T* at, T old, T value) { \
    return swap##bits(at, old, value);                               \
  }                                                                  \
  COMPARE(bits, T, compare_exchange_strong)                          \
  COMPARE(bits, T, compare_exchange_weak)                            \
  UPDATE(bits, T, store, value)                                      \
  UPDATE(bits, T, exchange, value)                                   \
  UPDATE(bits, T, fetch_add, old + value)                            \
  UPDATE(bits, T, fetch_sub, old - value)                            \
  UPDATE(bits, T, fetch_and, old & value)                            \
  UPDATE(bits, T, fetch_or, old | value)                             \
  UPDATE(bits, T, fetch_xor, old ^ value)                            \
  UPDATE(bits, T, fetch_nand, ~(old & value))
#define NATIVE_ATOMICS(bits, T)                                      \
  static T swap##bits(T* at, T old, T value) { return __sync_val_compare_and_swap(at, old, value); } \
  ATOMICS(bits, T, __atomic_load_n(at, __ATOMIC_SEQ_CST))

NATIVE_ATOMICS(8, uint8_t) NATIVE_ATOMICS(16, uint16_t)
NATIVE_ATOMICS(32, uint32_t) NATIVE_ATOMICS(64, uint64_t)

// A lock, since the instruction would need libatomic in every program.
static __uint128_t swap128(__uint128_t* at, __uint128_t old, __uint128_t value) {
  static char is_locked;
  while (__atomic_test_and_set(&is_locked, __ATOMIC_SEQ_CST)) {}
  __uint128_t seen = *at;
  if (seen == old && value != old) *at = value;
  __atomic_clear(&is_locked, __ATOMIC_SEQ_CST);
  return seen;
}
ATOMICS(128, __uint128_t, swap128(at, 0, 0))
