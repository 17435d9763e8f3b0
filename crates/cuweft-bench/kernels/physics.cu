// Position-based dynamics for many small worlds. Each world is a rope of PARTICLES particles in a
// plane, hanging from the origin above a floor. Link i joins particle i to the one before it.

#include "common.cuh"

constexpr int PARTICLES = 8;

extern "C" __global__ void accelerate(float2* out, const float2* velocities, float gravity,
                                      float dt, int n) {
    int i = element();
    if (i >= n) return;
    float2 v = velocities[i];
    out[i] = {v.x, v.y - gravity * dt};
}

extern "C" __global__ void advance(float2* out, const float2* positions, const float2* velocities,
                                   float dt, int n) {
    int i = element();
    if (i >= n) return;
    float2 x = positions[i], v = velocities[i];
    out[i] = {x.x + dt * v.x, x.y + dt * v.y};
}

extern "C" __global__ void count_contacts(unsigned* contacts, const float2* positions, float floor,
                                          int n) {
    int i = element();
    if (i < n && positions[i].y < floor) atomicAdd(contacts, 1);
}

// Takes back part of the sliding of each particle that is under the floor.
extern "C" __global__ void apply_friction(float2* positions, const float2* previous, float floor,
                                          float friction, int n) {
    int i = element();
    if (i < n && positions[i].y < floor)
        positions[i].x -= friction * (positions[i].x - previous[i].x);
}

extern "C" __global__ void lift_to_floor(float2* positions, float floor, int n) {
    int i = element();
    if (i < n) positions[i].y = fmaxf(positions[i].y, floor);
}

// The vector by which each link is longer than it should be.
extern "C" __global__ void measure_links(float2* stretches, const float2* positions, float length,
                                         int n) {
    int i = element();
    if (i >= n) return;
    float2 end = positions[i];
    float2 start = i % PARTICLES == 0 ? float2{0.0f, 0.0f} : positions[i - 1];
    float dx = end.x - start.x, dy = end.y - start.y;
    float excess = 1.0f - length * rsqrtf(dx * dx + dy * dy);
    stretches[i] = {excess * dx, excess * dy};
}

// One Jacobi step: each particle takes its share of the stretch of the links on either side.
extern "C" __global__ void relax_links(float2* positions, const float2* stretches, float share,
                                       int n) {
    int i = element();
    if (i >= n) return;
    float2 x = positions[i], above = stretches[i];
    float2 below = i % PARTICLES == PARTICLES - 1 ? float2{0.0f, 0.0f} : stretches[i + 1];
    positions[i] = {x.x + share * (below.x - above.x), x.y + share * (below.y - above.y)};
}

// Counts the worlds with a link out of tolerance, a thread per world.
extern "C" __global__ void count_unsolved(unsigned* unsolved, const float2* stretches,
                                          float tolerance, int worlds) {
    int world = element();
    if (world >= worlds) return;
    float worst = 0.0f;
    for (int link = 0; link < PARTICLES; link++) {
        float2 stretch = stretches[world * PARTICLES + link];
        worst = fmaxf(worst, stretch.x * stretch.x + stretch.y * stretch.y);
    }
    if (worst > tolerance * tolerance) atomicAdd(unsolved, 1);
}

// What the solver counts. It starts as zeros.
struct Progress {
    unsigned unsolved;
    unsigned iterations;
};

// One thread.
extern "C" __global__ void decide(unsigned* running, Progress* progress, unsigned limit) {
    Progress now = *progress;
    *progress = {0, now.iterations + 1};
    *running = now.unsolved > 0 && now.iterations + 1 < limit;
}

extern "C" __global__ void differentiate(float2* velocities, const float2* positions,
                                         const float2* previous, float dt, int n) {
    int i = element();
    if (i >= n) return;
    float2 x = positions[i], old = previous[i];
    velocities[i] = {(x.x - old.x) / dt, (x.y - old.y) / dt};
}
