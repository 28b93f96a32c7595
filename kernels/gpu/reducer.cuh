// The expressions of a `Reducer` of reducers.py, as functions.
#pragma once
#include "totals.cuh"

using Total = TOTAL;
using Result = RESULT;

inline Total identity() { return IDENTITY; }
inline Total lift(IN x, INDEX position) { return LIFT; }
inline auto finish(Total total, Divisor divisor) { return FINISH; }
struct Combine {
    Total operator()(Total a, Total b) const { return COMBINE; }
};
