// The CUDA versions of the CPU kernels. They do the same arithmetic in the same order, so the bits agree.
//
// Compiled for each case, with these defined: Source and Target (types), CHANNELS, PLANAR, RESAMPLES,
// RADIUS and ANTIALIAS. There are no headers and no barriers, so a host compiler can run it too.

typedef long long i64;
typedef unsigned char uint8;
typedef float float32;

struct float16 {
    unsigned short bits;
    float16() = default;
    __device__ float16(float value) {
#ifdef __CUDA_ARCH__
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
        _Float16 half = value;
        __builtin_memcpy(&bits, &half, 2);
#endif
    }
};

// A row of the table that pixels.py describes.
struct Axis { i64 box_start, box_length, size, window_start, window_length; };
struct Entry { i64 source, pitch, target, flip; Axis y, x; };

const int LANES = 4;  // Pixels per thread, so that a thread can store whole vectors.
struct alignas(LANES * sizeof(Target)) Vector { Target lane[LANES]; };

__device__ inline double filter(double distance) {
    double x = fabs(distance), a = ANTIALIAS ? -0.5 : -0.75;
    if (x >= RADIUS) return 0;
    if (RADIUS == 1) return 1 - x;
    return x < 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * a;
}

// The source pixels that one position of an axis blends.
struct Taps {
    int first, count;
    double centre, stretch, total;

    __device__ Taps(const Axis& axis, int position) {
        double scale = (double)axis.box_length / axis.size;
        stretch = ANTIALIAS && scale > 1 ? scale : 1;
        centre = (position + 0.5) * scale;
        first = (int)centre, count = 1, total = 0;
        if (RADIUS == 0 || scale == 1) return;
        int low = (int)(centre - RADIUS * stretch + 0.5), high = (int)(centre + RADIUS * stretch + 0.5);
        first = low > 0 ? low : 0;
        count = (high < axis.box_length ? high : (int)axis.box_length) - first;
        for (int tap = 0; tap < count; ++tap) total += raw(tap);
    }
    __device__ double raw(int tap) const { return filter((first + tap + 0.5 - centre) / stretch); }
    __device__ float weight(int tap) const { return total == 0 ? 1 : (float)(raw(tap) / total); }
};

__device__ inline const Source* pixel_at(const Entry& entry, int y, int x) {
    const Source* line = (const Source*)(entry.source + (entry.y.box_start + y) * entry.pitch);
    return line + (entry.x.box_start + x) * CHANNELS;
}

// Pixel (y, x) of the resampled box, or zeros outside it.
__device__ inline void sample(const Entry& entry, int y, int x, float* pixel) {
    for (int c = 0; c < CHANNELS; ++c) pixel[c] = 0;
    if ((unsigned)y >= (unsigned)entry.y.size || (unsigned)x >= (unsigned)entry.x.size) return;
    if (!RESAMPLES) {
        const Source* source = pixel_at(entry, y, x);
        for (int c = 0; c < CHANNELS; ++c) pixel[c] = __ldg(source + c);
        return;
    }
    Taps down(entry.y, y), across(entry.x, x);
    for (int i = 0; i < across.count; ++i) {
        float column[CHANNELS] = {};
        for (int j = 0; j < down.count; ++j) {
            const Source* source = pixel_at(entry, down.first + j, across.first + i);
            float weight = down.weight(j);
            for (int c = 0; c < CHANNELS; ++c) column[c] += __ldg(source + c) * weight;
        }
        float weight = across.weight(i);
        for (int c = 0; c < CHANNELS; ++c) pixel[c] += column[c] * weight;
    }
    if (sizeof(Source) == 1)
        for (int c = 0; c < CHANNELS; ++c) pixel[c] = rintf(fminf(fmaxf(pixel[c], 0), 255));
}

// Renders LANES pixels, from the `start`th on.
__device__ inline void render_pixels(const Entry& entry, const float* gain, const float* bias, unsigned start) {
    unsigned width = entry.x.window_length, pixels = width * entry.y.window_length;
    if (start >= pixels) return;
    Vector values[CHANNELS];  // In the order in which they are stored.
    unsigned y = start / width, x = start % width;
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) {
        float pixel[CHANNELS];
        int column = entry.flip ? width - 1 - x : x;
        sample(entry, entry.y.window_start + y, entry.x.window_start + column, pixel);
#pragma unroll
        for (int c = 0; c < CHANNELS; ++c) {
            int at = PLANAR ? c * LANES + lane : lane * CHANNELS + c;
            values[at / LANES].lane[at % LANES] = pixel[c] * gain[c] + bias[c];
        }
        if (++x == width) x = 0, ++y;
    }

    Target* target = (Target*)entry.target;
    bool aligned = pixels % LANES == 0 && entry.target % sizeof(Vector) == 0;
#pragma unroll
    for (int v = 0; v < CHANNELS; ++v) {
        i64 at = PLANAR ? (i64)v * pixels + start : (i64)start * CHANNELS + v * LANES;
        i64 end = (i64)(PLANAR ? v + 1 : CHANNELS) * pixels;
        if (aligned) *(Vector*)(target + at) = values[v];
        else
            for (int lane = 0; lane < LANES; ++lane)
                if (at + lane < end) target[at + lane] = values[v].lane[lane];
    }
}

// Each image has `tiles` blocks. After the table come all the gains, and then all the biases.
extern "C" __global__ void render(const Entry* __restrict__ table, i64 images, i64 tiles) {
    unsigned image = blockIdx.x / (unsigned)tiles, tile = blockIdx.x % (unsigned)tiles;
    const Entry entry = table[image];
    const float* affine = (const float*)(table + images) + image * CHANNELS;
    float gain[CHANNELS], bias[CHANNELS];
    for (int c = 0; c < CHANNELS; ++c) gain[c] = affine[c], bias[c] = affine[images * CHANNELS + c];
    render_pixels(entry, gain, bias, (tile * blockDim.x + threadIdx.x) * LANES);
}

// A block for each image. Each thread leaves its share of every channel's sum and sum of squares.
extern "C" __global__ void moments(const i64* addresses, const i64* pixels, double* shares, i64 images) {
    const Source* image = (const Source*)addresses[blockIdx.x];
    double sums[2][CHANNELS] = {};
    for (i64 pixel = threadIdx.x; pixel < pixels[blockIdx.x]; pixel += blockDim.x)
        for (int c = 0; c < CHANNELS; ++c) {
            double value = image[pixel * CHANNELS + c];
            sums[0][c] += value, sums[1][c] += value * value;
        }
    for (int power = 0; power < 2; ++power)
        for (int c = 0; c < CHANNELS; ++c)
            shares[((power * images + blockIdx.x) * CHANNELS + c) * blockDim.x + threadIdx.x] = sums[power][c];
}
