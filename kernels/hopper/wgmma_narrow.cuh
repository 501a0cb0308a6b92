// Warpgroup products of a width chosen at run time: d[64, n] = a[64, 16] * b[16, n] (+ d).
//
// They use the first n / 2 of the 128 accumulators, and take time in proportion.
#pragma once

#include "hopper/wgmma.cuh"

constexpr int WIDTH_STEP = 16;

// clang-format off
#define WIDTH_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define WIDTH_32 WIDTH_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define WIDTH_48 WIDTH_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define WIDTH_64 WIDTH_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define WIDTH_80 WIDTH_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define WIDTH_96 WIDTH_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define WIDTH_112 WIDTH_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define WIDTH_128 WIDTH_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define WIDTH_144 WIDTH_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define WIDTH_160 WIDTH_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define WIDTH_176 WIDTH_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define WIDTH_192 WIDTH_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define WIDTH_208 WIDTH_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define WIDTH_224 WIDTH_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define WIDTH_240 WIDTH_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define WIDTH_256 WIDTH_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define WIDTHS(X) \
  X(16) X(32) X(48) X(64) X(80) X(96) X(112) X(128) \
  X(144) X(160) X(176) X(192) X(208) X(224) X(240) X(256)

// Starts a product one panel deep, as one batch.
template <ja_dtype TYPE, int WIDTH, bool A_TRANSPOSED, bool B_TRANSPOSED = false>
DEVICE void start_narrow_product(float (&d)[128], uint32_t a, uint32_t b, bool add) {
#define IF_WIDTH(n)                                                                          \
  if constexpr (WIDTH == n) {                                                                \
    WGMMA("m64n" #n "k16", WIDTH_##n, "%128", "%129, %130, add, 1, 1, %131, %132",           \
          BIND_128 : "r"(int{add || step > 0}), "l"(operand<JA_PANEL, A_TRANSPOSED>(a, step)), \
          "l"(operand<JA_PANEL, B_TRANSPOSED>(b, step)), "n"(int{A_TRANSPOSED}),             \
          "n"(int{B_TRANSPOSED}));                                                           \
  }
  mma_begin();
  UNROLL for (int step = 0; step < JA_PANEL / MMA_K; ++step) { WIDTHS(IF_WIDTH) }
  mma_commit();
#undef IF_WIDTH
}

template <int WIDTH>
struct known_width {
  static constexpr int value = WIDTH;
};

// Calls `body` with the known_width of a multiple of WIDTH_STEP. The jump takes as long as a narrow
// product, so a loop belongs inside it.
template <typename Body>
DEVICE void with_width(int width, Body body) {
#define CASE(n) case n / WIDTH_STEP: body(known_width<n>{}); break;
  switch (width / WIDTH_STEP) {
    WIDTHS(CASE)
    default: __builtin_unreachable();
  }
#undef CASE
}
// clang-format on
