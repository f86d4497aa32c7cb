// The two kernels of the loss scaler. scaler.py packs these structs, and has the same logic in torch ops.

#define TENSORS 64
#define THREADS 256
#define PER_THREAD 8

struct Gradients {
    float* data[TENSORS];
    long long size[TENSORS];
    const float* scale;
    float* found_inf;
    int end_block[TENSORS];
};

// Torch's multi-tensor kernel gives each block 65,536 elements, which leaves most of the GPU idle.
extern "C" __global__ void unscale(const __grid_constant__ Gradients g) {
    int t = 0;
    for (int stride = TENSORS / 2; stride; stride /= 2)
        if ((int)blockIdx.x >= g.end_block[t + stride - 1]) t += stride;
    const long long block = blockIdx.x - (t ? g.end_block[t - 1] : 0);
    const long long first = block * THREADS * PER_THREAD + threadIdx.x, size = g.size[t];
    float* data = g.data[t];
    float values[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) values[i] = first + i * THREADS < size ? data[first + i * THREADS] : 0.f;
    const float inverse = __frcp_rn(*g.scale);
    bool overflow = false;
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
        overflow |= !isfinite(values[i]);
        if (first + i * THREADS < size) data[first + i * THREADS] = values[i] * inverse;
    }
    if (overflow) *g.found_inf = 1.f;
}

struct Step {
    float* row;
    float* scale;
    float* found_inf;
    long long* streak;
    long long* applied;
    float* lrs;
    double* settings;
    const float* loss;
    const float* table;
    const double* settings_table;
    const float* multiplier;
    long long table_rows, groups, growth_interval;
    float growth, backoff, lowest, highest;
};

extern "C" __global__ void finish_step(const Step s) {
    const bool skipped = *s.found_inf != 0.f;
    const float scale = *s.scale, loss = *s.loss, lr = s.lrs[0], multiplier = *s.multiplier;
    const long long streak = skipped ? 0 : *s.streak + 1, applied = *s.applied + !skipped;
    const bool grow = streak >= s.growth_interval;
    const float* next = s.table + applied % s.table_rows * s.groups;
    for (long long group = 0; group < s.groups; ++group) s.lrs[group] = next[group] * multiplier;
    const double* settings = s.settings_table + applied % s.table_rows * s.groups * 3;
    for (long long i = 0; i < s.groups * 3; ++i) s.settings[i] = settings[i];
    s.row[0] = loss;
    s.row[1] = scale;
    s.row[2] = lr;
    s.row[3] = skipped;
    *s.scale = fminf(fmaxf(scale * (skipped ? s.backoff : grow ? s.growth : 1.f), s.lowest), s.highest);
    *s.streak = grow ? 0 : streak;
    *s.applied = applied;
    *s.found_inf = 0.f;
}
