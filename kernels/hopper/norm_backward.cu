// The backward pass of RMSNorm and LayerNorm, for wide rows. Registers hold the strip's shares of
// dgamma and dbeta from the first row to the last. That leaves none for a row, which is read from
// its stage twice. A cluster is one of the portable kernel's groups, and leaves the same partials.
#include "hopper/strips.cuh"
#include "portable/norm_gradient.h"

DEVICE params view_of(const ja_strips_params &p, const strip_walk &walk) {
  params view = p.norm_backward;
  view.x = staged(p.strips, walk, 0);
  view.dout = staged(p.strips, walk, 1);
  view.dsum = staged(p.strips, walk, 2);  // read only if the call has one
  view.shape.gamma = kept_weights(p.strips, 0);
  view.dx = strip_of(p.strips, walk, view.dx);
  return view;
}

DEVICE float pivot_of(const ja_strips_params &p, variant v, int row) {
  return v.centers && row < p.strips.rows ? p.norm_backward.mean[row] : 0;
}

DEVICE row_terms measure_row(const ja_strips &s, const params &view, variant v,
                             const strip_walk &walk, float pivot) {
  SHARED float exchange[JA_NORM_SUMS * MAX_WAVES];
  const span at = whole_strip(walk);
  float sums[JA_NORM_SUMS] = {};
  UNROLL for (int i = 0; i < v.kept; ++i) {
    if (!is_inside(v.f, &at, i, 0)) continue;
    const inputs in = load_inputs(&view, v.f, &at, i);
    float gamma[JA_PACKET];
    load_scales(&view, v, &at, i, gamma);
    add_to_sums(v, &at, i, &in, gamma, pivot, sums);
  }
  sum_over_row(sums, sum_count(v), block_threads(), exchange);

  tell_cluster(s, walk, {sums[0], sums[1], v.centers ? sums[2] : 0, v.centers ? sums[3] : 0});
  const float4 heard = hear_cluster(s, walk, {});
  float totals[JA_NORM_SUMS] = {heard.x, heard.y, heard.z, heard.w};
  sum_over_row(totals, sum_count(v), JA_STRIP_MAX_BLOCKS, nullptr);
  return terms_of(&view.shape, v, pivot, totals);
}

DEVICE void write_row(const params &view, variant v, const strip_walk &walk, row_terms terms,
                      bool has_dsum, shares *own) {
  const span at = whole_strip(walk);
  UNROLL for (int i = 0; i < v.kept; ++i) {
    if (!is_inside(v.f, &at, i, 0)) continue;
    const inputs in = load_inputs(&view, v.f, &at, i);
    float gamma[JA_PACKET], dx[JA_PACKET];
    load_scales(&view, v, &at, i, gamma);
    const packet dsum = has_dsum ? load_from(v.f, view.dsum, &at, i) : packet{};
    differentiate(v, &in, dsum, gamma, &terms, dx, &own[i]);
    store_to(v.f, view.dx, &at, i, dx);
  }
}

DEVICE void walk_rows(const ja_strips_params &p, variant v, ja_dtype gamma_type, bool has_dsum,
                      strip_walk &walk, shares *own) {
  const ja_strips &s = p.strips;
  float next_pivot = pivot_of(p, v, walk.row);
  NO_UNROLL for (; walk.row < s.rows; next_row(s, walk)) {
    params view = view_of(p, walk);
    view.shape.gamma_type = gamma_type;
    const float pivot = next_pivot;
    next_pivot = pivot_of(p, v, walk.row + s.clusters);
    await_stage(walk);
    write_row(view, v, walk, measure_row(s, view, v, walk, pivot), has_dsum, own);
    refill_stage(s, walk);
  }
}

DEVICE void norm_backward(const ja_strips_params &p, variant v) {
  const ja_strips &s = p.strips;
  strip_walk walk = start_walk(s);
  shares own[JA_STRIP_THREAD_BYTES / sizeof(vector16)] = {};
  // Instructions limit the speed, so the usual case has its own copy of the loop.
  const ja_dtype gamma_type = p.norm_backward.shape.gamma_type;
  if (gamma_type == v.f.type && !p.norm_backward.dsum.data) {
    walk_rows(p, v, v.f.type, false, walk, own);
  } else {
    walk_rows(p, v, gamma_type, p.norm_backward.dsum.data, walk, own);
  }

  span at = whole_strip(walk);
  at.row = block_index() / s.blocks;
  at.start = walk.begin;
  const ja_rows *partials = p.norm_backward.partials;
  UNROLL for (int i = 0; i < v.kept; ++i) {
    store_to(format_of(JA_F32, true), partials[0], &at, i, own[i].dgamma);
    if (v.centers) store_to(format_of(JA_F32, true), partials[1], &at, i, own[i].dbeta);
  }
}

#define DEFINE_ONE(name, type, centers)                                                   \
  STRIP_KERNEL(JA_STRIP_GRADIENT_RESIDENT) name(const GRID_CONSTANT ja_strips_params p) { \
    norm_backward(p, strip_variant(type, centers, false));                                \
  }
#define DEFINE(suffix, type)                             \
  DEFINE_ONE(ja_rms_norm_backward_##suffix, type, false) \
  DEFINE_ONE(ja_layer_norm_backward_##suffix, type, true)
JA_STRIP_VARIANTS(DEFINE)
