// The numbers that winograd.cpp computes with. Its transforms are always in float32.
// A `Word` is four bytes of a factor of its products: one float, or with -DBFLOAT16 two channels' 16-bit integers.

#include <algorithm>
#include <cstdint>

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef float Word;
constexpr int PANEL = 2 * LANES;

static inline Vector& vector_at(const void* place) { return *static_cast<Vector*>(const_cast<void*>(place)); }
static inline Vector load(const float* place) { return vector_at(place); }
static inline void store(float* place, Vector value) { vector_at(place) = value; }

#ifndef BFLOAT16

typedef float Pixel;
typedef Vector Sums;
constexpr int CHANNELS_A_WORD = 1;

static inline Sums multiply_add(Sums sums, Word a, const Word* b) { return sums + a * load(b); }
static inline Vector unpack(Sums sums, Word, const Word*) { return sums; }
static inline void pack_row(const float*, int64_t, Word*) {}
static inline void pack_panel(const float* from, int64_t depth, Word* to) { std::copy_n(from, depth * PANEL, to); }

#else

// AVX-512 multiplies 16-bit integers as quickly as bfloat16, and they keep enough digits for tiles this large.
#if !defined(__AVX512BF16__) || !defined(__AVX512VNNI__) || defined(__AMX_BF16__)
#error This CPU lacks the instructions, or has matrix units that PyTorch uses and this kernel does not.
#endif
#include <immintrin.h>

typedef uint16_t Pixel;
typedef __v16si Sums;
constexpr int CHANNELS_A_WORD = 2;
// No sum can overflow: a row's largest entry, times the total size of a filter's entries, is under 2^31.
constexpr float ROW_PEAK = 4095, FILTER_TOTAL = 500000, FILTER_PEAK = 32000, LEAST = 1e-33;

static inline Vector load(const Pixel* place) {
    return (Vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_epi16(place)), 16);
}
static inline void store(Pixel* place, Vector value) { _mm256_storeu_epi16(place, (__m256i)_mm512_cvtneps_pbh(value)); }

static inline Sums multiply_add(Sums sums, const Word& a, const Word* b) {
    return (Sums)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)_mm512_set1_ps(a), (__m512i)load(b));
}

static inline Vector unpack(Sums sums, Word row_unit, const Word* filter_units) {
    return __builtin_convertvector(sums, Vector) * load(filter_units) * row_unit;
}

// Whole numbers, and after them the unit that they count. A NaN has the largest bits, so the unit passes it on.
static inline void pack_row(const float* from, int64_t depth, Word* to) {
    __m512i peaks = (__m512i)_mm512_set1_ps(LEAST);
    for (int64_t c = 0; c < depth; c += LANES) peaks = _mm512_max_epi32(peaks, (__m512i)_mm512_abs_ps(load(from + c)));
    float peak = __builtin_bit_cast(float, _mm512_reduce_max_epi32(peaks)), scale = ROW_PEAK / peak;
    for (int64_t c = 0; c < depth; c += LANES)
        _mm256_storeu_epi16(to + c / 2, _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(load(from + c) * scale)));
    to[depth / 2] = peak * (1 / ROW_PEAK);
}

// Likewise for a panel, in which each column is a filter with a unit of its own.
static inline void pack_panel(const float* from, int64_t depth, Word* to) {
    for (int half = 0; half < 2; half++, from += LANES, to += LANES) {
        Vector total = Vector{} + LEAST, peak = {};
        for (int64_t k = 0; k < depth; k++) {
            Vector size = _mm512_abs_ps(load(from + k * PANEL));
            total += size, peak = _mm512_max_ps(peak, size);
        }
        Vector unit = _mm512_max_ps(peak / FILTER_PEAK, total / FILTER_TOTAL), scale = 1 / unit;
        auto whole = [&](int64_t k) { return (__v16su)_mm512_cvtps_epi32(load(from + k * PANEL) * scale); };
        for (int64_t k = 0; k < depth; k += 2)
            store(to + k / 2 * PANEL, (Vector)((whole(k) & 0xffff) | whole(k + 1) << 16));
        store(to + depth / 2 * PANEL, unit);
    }
}

#endif
