// The running totals of reductions that are more than one number.
#pragma once
#include "numbers.cuh"

// What a mean or a variance is divided by, in both widths, so that float kernels need no double.
struct Divisor {
    double wide;
    float narrow;
};

inline float divided(float total, Divisor by) { return total / by.narrow; }
inline double divided(double total, Divisor by) { return total / by.wide; }
template <class T> inline Complex<T> divided(Complex<T> total, Divisor by) {
    return {divided(total.re, by), divided(total.im, by)};
}

// `squares` adds up the squared deviations from the mean. Merging these cancels nothing.
template <class T> struct alignas(16) Moments { T count, mean, squares, unused; };

template <class T> inline Moments<T> moments_of(T x) { return {1, x, x - x}; }

template <class T> inline Moments<T> add_moments(Moments<T> a, Moments<T> b) {
    T count = a.count + b.count, weight = b.count / fmax(count, T(1)), distance = b.mean - a.mean;
    T between = distance * (distance * (a.count * weight));
    return {count, fma(distance, weight, a.mean), a.squares + b.squares + between};
}

template <class T, class Position> struct alignas(2 * sizeof(Position)) Candidate {
    T value;
    Position position;
};

// NaN beats every number, and of equals the first wins.
template <bool GREATEST, class C> inline C better(C a, C b) {
    bool is_a_nan = a.value != a.value, is_b_nan = b.value != b.value;
    bool is_tie = a.value == b.value || (is_a_nan && is_b_nan);
    bool is_beyond = is_a_nan || (GREATEST ? a.value > b.value : a.value < b.value);
    bool is_a = is_tie ? a.position < b.position : is_beyond;
    return {is_a ? a.value : b.value, is_a ? a.position : b.position};
}

// A sum of exponentials that cannot overflow, kept in a complex number: `im` adds up exp(x - re),
// where `re` is the largest x. That stays above -infinity, so that two can be subtracted.
template <class T> inline Complex<T> exp_sum_of(T x) {
    constexpr T LEAST = sizeof(T) == 4 ? -0x1.fffffep127 : -0x1.fffffffffffffp1023;
    if (x < LEAST) return {LEAST, 0};
    return {x, x - x + 1};  // NaN for NaN and for +infinity.
}

template <class T> inline Complex<T> add_exp_sums(Complex<T> a, Complex<T> b) {
    T scale = exp(-fabs(a.re - b.re));
    bool is_a_larger = a.re > b.re;
    T larger = is_a_larger ? a.im : b.im, smaller = is_a_larger ? b.im : a.im;
    return {fmax(a.re, b.re), fma(smaller, scale, larger)};
}
