// The gradients of RMSNorm and LayerNorm. With r the inverse deviation, n the normalised row and
// g = dout gamma:
//
//   dx = r (g - mean(g) - n mean(g n)) + dsum        dgamma = sum over rows of dout n
//
// RMSNorm lacks mean(g), and dbeta, the sum of dout. r is computed again, in the same reduction as
// the means, with LayerNorm's saved mean as the pivot.
#ifndef JA_PORTABLE_NORM_GRADIENT_H
#define JA_PORTABLE_NORM_GRADIENT_H

#include "portable/norm_params.h"
#include "portable/span.h"

typedef ja_norm_backward_params params;

typedef struct inputs {
  packet x, dout;
} inputs;

// n = (x - pivot) scale - shift, and the two means in the formula.
typedef struct row_terms {
  float pivot, scale, shift, mean_product, mean_gradient;
} row_terms;

typedef struct shares {
  float dgamma[JA_PACKET], dbeta[JA_PACKET];
} shares;

DEVICE int sum_count(variant v) { return v.centers ? JA_NORM_SUMS : JA_DEVIATIONS; }

DEVICE inputs load_inputs(const params *p, format f, const span *at, int i) {
  const inputs loaded = {load_from(f, p->x, at, i), load_from(f, p->dout, at, i)};
  return loaded;
}

DEVICE packet load_dsum(const params *p, format f, const span *at, int i) {
  return load_packet(f, start_of(f, p->dsum, at), column_of(at, i), p->dsum.data ? at->width : 0);
}

DEVICE float load_pivot(const params *p, variant v, const span *at) {
  return v.centers && at->width > 0 ? p->mean[at->row] : 0;
}

DEVICE void load_scales(const params *p, variant v, const span *at, int i, float *gamma) {
  load_weights(p->shape.gamma_type, p->shape.gamma, v.f, at, i, gamma);
  UNROLL for (int j = 0; !v.centers && j < JA_PACKET; ++j) gamma[j] += p->gamma_offset;
}

DEVICE void add_to_sums(variant v, const span *at, int i, const inputs *in, const float *gamma,
                        float pivot, float *sums) {
  if (v.centers && !is_inside(v.f, at, i, 0)) return;
  UNROLL for (int j = 0; j < JA_PACKET; ++j) {
    if (v.centers && is_past_end(v.f, at, i, j)) continue;
    const float x = value_at(v.f.type, &in->x, j) - pivot;
    const float g = value_at(v.f.type, &in->dout, j) * gamma[j];
    sums[JA_SQUARES] += x * x;
    sums[JA_PRODUCTS] += g * x;
    sums[JA_DEVIATIONS] += x;
    sums[JA_GRADIENTS] += g;
  }
}

DEVICE row_terms terms_of(const ja_norm_shape *shape, variant v, float pivot, const float *sums) {
  const float offset = v.centers ? sums[JA_DEVIATIONS] * shape->inverse_width : 0;
  const float gradients = v.centers ? sums[JA_GRADIENTS] : 0;
  const float scale = v.centers ? inverse_deviation(shape, sums[JA_SQUARES], offset)
                                : inverse_rms(shape, sums[JA_SQUARES]);
  const row_terms terms = {pivot, scale, v.centers ? offset * scale : 0,
                           (sums[JA_PRODUCTS] - offset * gradients) * scale * shape->inverse_width,
                           v.centers ? gradients * shape->inverse_width : 0};
  return terms;
}

// Gives a packet of dx, and adds to its shares.
DEVICE void differentiate(variant v, const inputs *in, packet dsum, const float *gamma,
                          const row_terms *row, float *dx, shares *own) {
  UNROLL for (int j = 0; j < JA_PACKET; ++j) {
    const float normed = (value_at(v.f.type, &in->x, j) - row->pivot) * row->scale - row->shift;
    const float dout = value_at(v.f.type, &in->dout, j);
    dx[j] = row->scale * (dout * gamma[j] - row->mean_gradient - normed * row->mean_product) +
            value_at(v.f.type, &dsum, j);
    own->dgamma[j] += dout * normed;
    if (v.centers) own->dbeta[j] += dout;
  }
}

#endif
