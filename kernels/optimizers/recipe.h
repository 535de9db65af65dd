/* The parts of the recipe for asynchronous training that follow from the number of workers. Servers
 * apply them, and tasks report them. docs/asynchrony.md has the measurements. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Adam moves each weight about as far whatever its gradient, so it swings with fewer workers. */
static inline bool mn_recipe_damps(uint32_t workers, bool damps_moves) {
    return workers > (damps_moves ? 2 : 4);
}

/* A worker's momentum must outlast the others' updates between two of its own. Past 0.9 it
 * would swing for longer than that gains, and damping takes over. */
static inline float mn_recipe_momentum(uint32_t workers, float solvers_momentum) {
    float least = (float)(1 - 0.8 / (workers < 8 ? workers : 8));
    return solvers_momentum > least ? solvers_momentum : least;
}

/* How far a gradient moves the weights at once, where Nesterov's form has 1 + k. The rest
 * follows through the shared momentum, which gives it out evenly from the next push on. That is
 * half a turn of the workers sooner than their own momenta would, so as much is held back here. */
static inline float mn_recipe_first_move(uint32_t workers, float k) {
    return 1 + k - k * k / 2 * (1 - 1 / (float)workers);
}

/* The later a gradient, the weaker the directions in which it makes the weights swing. */
static inline uint32_t mn_recipe_damped_directions(uint32_t workers) {
    return workers <= 8 ? 4 : workers <= 32 ? 6 : 12;
}

/* Damping so many directions slows the start by itself. */
static inline uint64_t mn_recipe_warm_up(uint32_t workers) {
    if (workers <= 32) return 25 * (uint64_t)workers;
    return workers <= 64 ? 400 : 400 * (uint64_t)workers / 64;
}

/* With this on the rate, a steady gradient moves the weights as far as under the solver's own. */
static inline double mn_recipe_rate_scale(float momentum, float solvers_momentum) {
    return momentum > solvers_momentum ? (1.0 - momentum) / (1.0 - solvers_momentum) : 1;
}

/* AdaDelta tunes its steps to the longest that one worker can take. */
static inline float mn_recipe_adadelta_rate_scale(uint32_t workers) {
    return workers > 2 ? 2.0f / (float)workers : 1;
}
