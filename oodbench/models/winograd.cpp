// Winograd's 3 x 3 convolution, on tiles of 4 x 4 outputs. winograd_kernel.py compiles and calls it.
// A block of tiles is transformed, multiplied and transformed back while it is still in the CPU's cache.

#include <vector>

#include "winograd_numbers.h"

#ifdef __GLIBC__
#include <malloc.h>
// By default glibc hands each pass's freed tensors back to the system, and the next pass waits for new pages.
static const int KEEPS_MEMORY = mallopt(M_MMAP_THRESHOLD, 32 << 20) && mallopt(M_TRIM_THRESHOLD, 1 << 30);
#endif

constexpr int SIDE = 4, SPAN = SIDE + 2, POINTS = SPAN * SPAN;
// The sums of ROWS tiles by PANEL channels fill twelve registers, and AVX2 has only sixteen.
constexpr int ROWS = 6, BLOCK = 11 * ROWS;
// Rows that lie a power of two apart would push each other out of the cache.
constexpr int GAP = 16;
constexpr float INTO[SPAN][SPAN] = {INTO_ENTRIES}, OUT_OF[SIDE][SPAN] = {OUT_OF_ENTRIES};

// Images whose channels lie side by side in memory.
struct Images {
    Pixel* data;
    int64_t count, channels, height, width, image_stride, row_stride, column_stride;

    bool has(int64_t row, int64_t column) const { return 0 <= row && row < height && 0 <= column && column < width; }
    Pixel* at(int64_t image, int64_t row, int64_t column) const {
        return data + image * image_stride + row * row_stride + column * column_stride;
    }
};

// For each point, a matrix of a block's tiles by their channels.
struct Matrices {
    int64_t row_stride, point_stride;
    float* data;

    Matrices(std::vector<float>& memory, int64_t tiles, int64_t channels)
        : row_stride(channels + GAP), point_stride(tiles * row_stride + GAP) {
        memory.resize(std::max<size_t>(memory.size(), POINTS * point_stride + GAP));
        data = memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) % (4 * GAP) / 4;
    }
    float* at(int point, int64_t tile) const { return data + point * point_stride + tile * row_stride; }
};

struct Tile {
    int64_t image, top, left;
};

// Row i of a constant matrix times some vectors. Once the loops are unrolled, its zeros cost nothing.
template <typename Read>
static inline Vector combined(const float (&weights)[SPAN], Read read) {
    Vector sum = -Vector{};
#pragma GCC unroll 6
    for (int k = 0; k < SPAN; k++)
        if (weights[k] != 0) sum += weights[k] * read(k);
    return sum;
}

// matrix * tile * transposed matrix, for a tile that is read and written one entry at a time.
template <int SIZE, typename Read, typename Write>
static inline void transform(const float (&matrix)[SIZE][SPAN], Read read, Write write) {
    Vector half[SIZE][SPAN];
    for (int j = 0; j < SPAN; j++) {
        Vector column[SPAN];
#pragma GCC unroll 6
        for (int k = 0; k < SPAN; k++) column[k] = read(k, j);
#pragma GCC unroll 6
        for (int i = 0; i < SIZE; i++) half[i][j] = combined(matrix[i], [&](int k) { return column[k]; });
    }
    for (int i = 0; i < SIZE; i++) {
        Vector row[SPAN];
#pragma GCC unroll 6
        for (int k = 0; k < SPAN; k++) row[k] = half[i][k];
#pragma GCC unroll 6
        for (int j = 0; j < SIZE; j++) write(i, j, combined(matrix[j], [&](int k) { return row[k]; }));
    }
}

static void read_tile(const Images& x, Tile tile, const Pixel* zeros, float* __restrict to, int64_t point_stride) {
    const Pixel* pixels[SPAN][SPAN];
    for (int i = 0; i < SPAN; i++)
        for (int j = 0; j < SPAN; j++) {
            int64_t row = tile.top + i - 1, column = tile.left + j - 1;
            pixels[i][j] = x.has(row, column) ? x.at(tile.image, row, column) : zeros;
        }
    for (int64_t c = 0, channels = x.channels; c < channels; c += LANES)
        transform(
            INTO, [&](int i, int j) { return load(pixels[i][j] + c); },
            [&](int i, int j, Vector value) { store(to + (i * SPAN + j) * point_stride + c, value); });
}

// Without a bias, it adds to what y holds. Pixels beyond the edge go to `spare`.
static void write_tile(const Images& y, Tile tile, const Pixel* bias, Pixel* spare, const float* from, int64_t stride) {
    Pixel* pixels[SIDE][SIDE];
    for (int i = 0; i < SIDE; i++)
        for (int j = 0; j < SIDE; j++)
            pixels[i][j] = y.has(tile.top + i, tile.left + j) ? y.at(tile.image, tile.top + i, tile.left + j) : spare;
    for (int64_t c = 0, channels = y.channels; c < channels; c += LANES)
        transform(
            OUT_OF, [&](int i, int j) { return load(from + (i * SPAN + j) * stride + c); },
            [&](int i, int j, Vector value) {
                store(pixels[i][j] + c, value + load((bias ? bias : pixels[i][j]) + c));
            });
}

// ROWS rows of `a` times a panel of filters. Meanwhile it fetches a share of the next panel, which is far from cache.
static inline void multiply(const Word* a, int64_t a_stride, const Word* panel, int64_t words, float* out,
                            int64_t out_stride, const char* next, int64_t next_stride) {
    Sums sums[ROWS][2] = {};
#pragma GCC unroll 4
    for (int64_t k = 0; k < words; k++, panel += PANEL, next += next_stride) {
        __builtin_prefetch(next, 0, 2);
#pragma GCC unroll 12
        for (int n = 0; n < 2 * ROWS; n++)
            sums[n / 2][n % 2] = multiply_add(sums[n / 2][n % 2], a[n / 2 * a_stride + k], panel + n % 2 * LANES);
    }
#pragma GCC unroll 12
    for (int n = 0; n < 2 * ROWS; n++)
        store(out + n / 2 * out_stride + n % 2 * LANES,
              unpack(sums[n / 2][n % 2], a[n / 2 * a_stride + words], panel + n % 2 * LANES));
}

extern "C" int panel_width() { return PANEL; }

// From `taps`, which are (panels, input channels, 9, PANEL), by a `matrix` of (points, 9).
// `filters` is (points, panels, words + 1, PANEL).
extern "C" void transform_filters(const float* taps, const float* matrix, int points, int panels, int depth,
                                  Word* filters) {
    std::vector<float> panel(depth * PANEL);
    for (int64_t n = 0; n < panels; n++, taps += depth * 9 * PANEL)
        for (int point = 0; point < points; point++) {
            for (int k = 0; k < 2 * depth; k++) {
                Vector sum = {};
                for (int tap = 0; tap < 9; tap++)
                    sum += matrix[point * 9 + tap] * load(taps + (k / 2 * 9 + tap) * PANEL + k % 2 * LANES);
                store(&panel[k * LANES], sum);
            }
            pack_panel(panel.data(), depth, filters + (point * panels + n) * (depth / CHANNELS_A_WORD + 1) * PANEL);
        }
}

// `filters` has only the points that are `used`. At the others, every filter is zero.
extern "C" void convolve(const Images* x, const Images* y, const Word* filters, const bool* used, const Pixel* bias,
                         int threads) {
    int64_t down = (y->height + SIDE - 1) / SIDE, across = (y->width + SIDE - 1) / SIDE;
    int64_t tiles = y->count * down * across, depth = x->channels, words = depth / CHANNELS_A_WORD;
    int64_t blocks = (tiles + BLOCK * threads - 1) / (BLOCK * threads) * threads;
    int64_t block = blocks ? (tiles + blocks * ROWS - 1) / (blocks * ROWS) * ROWS : ROWS;
    auto tile = [&](int64_t n) { return Tile{n / across / down, n / across % down * SIDE, n % across * SIDE}; };
#pragma omp parallel for num_threads(threads)
    for (int64_t first = 0; first < tiles; first += block) {
        thread_local std::vector<float> input_memory, product_memory, tile_memory;
        Matrices inputs(input_memory, block, words), products(product_memory, block, y->channels);
        Matrices unpacked(tile_memory, 1, depth);
        std::vector<Pixel> zeros(depth), spare(y->channels);
        int64_t count = std::min(block, tiles - first), groups = (count + ROWS - 1) / ROWS;
        for (int64_t n = 0; n < count; n++) {
            if (CHANNELS_A_WORD == 1) {
                read_tile(*x, tile(first + n), zeros.data(), inputs.at(0, n), inputs.point_stride);
                continue;
            }
            read_tile(*x, tile(first + n), zeros.data(), unpacked.data, unpacked.point_stride);
            for (int point = 0; point < POINTS; point++)
                if (used[point]) pack_row(unpacked.at(point, 0), depth, inputs.at(point, n));
        }
        const Word* panel = filters;
        int64_t share = (4 * PANEL + groups - 1) / groups, panel_size = (words + 1) * PANEL;
        for (int point = 0; point < POINTS; point++) {
            if (!used[point]) {
                std::fill(products.at(point, 0), products.at(point, count), 0.0f);
                continue;
            }
            for (int64_t c = 0; c < y->channels; c += PANEL, panel += panel_size)
                for (int64_t group = 0; group < groups; group++)
                    multiply(inputs.at(point, group * ROWS), inputs.row_stride, panel, words,
                             products.at(point, group * ROWS) + c, products.row_stride,
                             reinterpret_cast<const char*>(panel + panel_size) + group * share * words, share);
        }
        for (int64_t n = 0; n < count; n++)
            write_tile(*y, tile(first + n), bias, spare.data(), products.at(0, n), products.point_stride);
    }
}
