// The update of SGD, Adam and AdamW, and the kernels round it. slots.py and update.py pack these structs.
//
// Torch's fused optimizers give each block 65,536 elements, so that a million weights fill 16 of 132 SMs.

#define TENSORS 56
#define THREADS 256
#define PER_THREAD 4

enum Kind { FLOAT, HALF, BFLOAT };
enum Flag { ADAM = 1, DECOUPLED = 2, MAXIMIZE = 4, NESTEROV = 8, WRITE_BACK = 16 };

// One weight. All its tensors are dense and have the same strides, so their shape does not matter.
struct Slot {
    float* weight;
    void* grad;
    float* first;   // the momentum, or the mean of the gradient
    float* second;  // the mean of its square
    float* peak;    // AMSGrad's greatest `second`
    float* count;   // of its updates so far
    unsigned short* copy;
    int size;
    short grad_kind, copy_kind;
};

struct Slots {
    Slot slot[TENSORS];
    int end_block[TENSORS];
};

// This block's weight, and this thread's first element in it.
__device__ const Slot& locate(const Slots& s, unsigned& start) {
    int t = 0;
    for (int stride = 32; stride; stride /= 2)
        if (t + stride < TENSORS && (int)blockIdx.x >= s.end_block[t + stride - 1]) t += stride;
    start = (blockIdx.x - (t ? s.end_block[t - 1] : 0)) * (THREADS * PER_THREAD) + threadIdx.x;
    return s.slot[t];
}

#define EACH_ELEMENT _Pragma("unroll") for (unsigned k = 0, i = start; k < PER_THREAD; ++k, i += THREADS)

__device__ void load(float* values, const float* data, unsigned start, unsigned size) {
    EACH_ELEMENT values[k] = data && i < size ? data[i] : 0.f;
}

__device__ void store(const float* values, float* data, unsigned start, unsigned size) {
    EACH_ELEMENT if (data && i < size) data[i] = values[k];
}

__device__ void load_grad(float* values, const Slot& s, unsigned start) {
    if (s.grad_kind == FLOAT) return load(values, (const float*)s.grad, start, s.size);
    unsigned short bits[PER_THREAD];
    EACH_ELEMENT bits[k] = i < (unsigned)s.size ? ((const unsigned short*)s.grad)[i] : 0;
    EACH_ELEMENT {
        if (s.grad_kind == HALF) asm("cvt.f32.f16 %0, %1;" : "=f"(values[k]) : "h"(bits[k]));
        else values[k] = __uint_as_float((unsigned)bits[k] << 16);
    }
}

// Rounds to the nearest even, as torch's casts do.
__device__ void store_copy(const float* values, const Slot& s, unsigned start) {
    EACH_ELEMENT if (s.copy && i < (unsigned)s.size) {
        const unsigned whole = __float_as_uint(values[k]);
        unsigned short bits = isnan(values[k]) ? 0x7fff : (whole + 0x7fff + (whole >> 16 & 1)) >> 16;
        if (s.copy_kind == HALF) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(values[k]));
        s.copy[i] = bits;
    }
}

// In a fixed order, so that every run gives the same bits. Only thread 0 gets it.
template <typename T> __device__ T block_sum(T value) {
    __shared__ T warps[THREADS / 32];
    for (int stride = 16; stride; stride /= 2) value += __shfl_down_sync(0xffffffff, value, stride);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    if (threadIdx.x == 0)
        for (int warp = 1; warp < THREADS / 32; ++warp) value += warps[warp];
    return value;
}

extern "C" __global__ void cast_weights(const __grid_constant__ Slots slots) {
    unsigned start;
    const Slot& s = locate(slots, start);
    float w[PER_THREAD];
    load(w, s.weight, start, s.size);
    store_copy(w, s, start);
}

struct Check {
    Slots slots;
    const float* scale;
    float* found_inf;
    float* squares;  // of the unscaled gradient, for each block
};

extern "C" __global__ void check_gradients(const __grid_constant__ Check c) {
    unsigned start;
    const Slot& s = locate(c.slots, start);
    float g[PER_THREAD], sum = 0.f;
    load_grad(g, s, start);
    const float inverse = c.scale ? __frcp_rn(*c.scale) : 1.f;
    bool overflow = false;
    EACH_ELEMENT {
        overflow |= !isfinite(g[k]);
        sum = fmaf(g[k] * inverse, g[k] * inverse, sum);
    }
    if (overflow && c.found_inf) *c.found_inf = 1.f;
    if (!c.squares) return;
    sum = block_sum(sum);
    if (threadIdx.x == 0) c.squares[blockIdx.x] = sum;
}

struct Norm {
    const float* squares;
    float* norm;
    long long blocks;
};

extern "C" __global__ void gradient_norm(const Norm n) {
    double sum = 0;
#pragma unroll 8
    for (long long i = threadIdx.x; i < n.blocks; i += THREADS) sum += n.squares[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) *n.norm = sqrt(sum);
}

struct Update {
    Slots slots;
    const float* lr;
    const float* scale;
    const float* found_inf;
    const float* norm;
    const double* scheduled;  // replaces each of `settings` for which it is not NaN
    double settings[3];       // momentum or the first beta, the second beta, weight decay
    float eps, undamped, most_norm;
    int flags;
};

__device__ double setting(const Update& u, int which) {
    const double value = u.scheduled ? u.scheduled[which] : u.settings[which];
    return isnan(value) ? u.settings[which] : value;
}

// 1 - beta ** count, without the cancellation that float32 would suffer.
__device__ float bias_correction(float one_less_beta, float count) {
    return -expm1f(count * log1pf(-one_less_beta));
}

extern "C" __global__ void update_weights(const __grid_constant__ Update u) {
    unsigned start;
    const Slot& s = locate(u.slots, start);
    float w[PER_THREAD], g[PER_THREAD], m[PER_THREAD], v[PER_THREAD], peak[PER_THREAD];
    const bool skipped = u.found_inf && *u.found_inf != 0.f;
    const float lr = *u.lr, scale = u.scale ? *u.scale : 1.f, norm = u.norm ? *u.norm : 0.f;
    const float count = s.count ? *s.count + 1.f : 1.f;
    load(w, s.weight, start, s.size);
    load(m, s.first, start, s.size);
    load(v, s.second, start, s.size);
    load(peak, s.peak, start, s.size);
    load_grad(g, s, start);
    const double beta1 = setting(u, 0), beta2 = setting(u, 1);
    const float decay = setting(u, 2);
    if (skipped) return store_copy(w, s, start);

    const float inverse = __frcp_rn(scale), room = u.norm ? u.most_norm / (norm + 1e-6f) : 1.f;
    EACH_ELEMENT g[k] = g[k] * inverse * (room > 1.f ? 1.f : room);
    if (u.flags & WRITE_BACK) store(g, (float*)s.grad, start, s.size);
    EACH_ELEMENT {
        if (u.flags & MAXIMIZE) g[k] = -g[k];
        if (decay != 0.f && u.flags & DECOUPLED) w[k] = fmaf(-lr * decay, w[k], w[k]);
        else if (decay != 0.f) g[k] = fmaf(decay, w[k], g[k]);
    }
    if (u.flags & ADAM) {
        const float rest1 = 1 - beta1, rest2 = 1 - beta2;
        const float size = lr / bias_correction(rest1, count), root = sqrtf(bias_correction(rest2, count));
        EACH_ELEMENT {
            m[k] = fmaf(rest1, g[k], (float)beta1 * m[k]);
            v[k] = fmaf(rest2 * g[k], g[k], (float)beta2 * v[k]);
            peak[k] = s.peak && peak[k] > v[k] ? peak[k] : v[k];
            w[k] = fmaf(-size, m[k] / (sqrtf(peak[k]) / root + u.eps), w[k]);
        }
    } else {
        const float momentum = beta1;
        EACH_ELEMENT {
            if (s.first && momentum != 0.f) {
                m[k] = fmaf(u.undamped, g[k], momentum * m[k]);  // rounds as torch's does
                g[k] = u.flags & NESTEROV ? fmaf(momentum, m[k], g[k]) : m[k];
            }
            w[k] = fmaf(-lr, g[k], w[k]);
        }
    }
    store(w, s.weight, start, s.size);
    store(m, s.first, start, s.size);
    store(v, s.second, start, s.size);
    store(peak, s.peak, start, s.size);
    store_copy(w, s, start);
}

struct Count {
    float* count[TENSORS];
    const float* found_inf;
};

extern "C" __global__ void count_updates(const __grid_constant__ Count c) {
    float* count = c.count[threadIdx.x];
    if (count && !(c.found_inf && *c.found_inf != 0.f)) *count += 1.f;
}
