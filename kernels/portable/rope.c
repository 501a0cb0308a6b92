// Rotary position embedding and its tables.
#include "common/overlap.h"
#include "portable/packet.h"

DEVICE void rotate(float *a, float *b, float cos_value, float sin_value) {
  const float rotated_a = *a * cos_value - *b * sin_value;
  *b = *b * cos_value + *a * sin_value;
  *a = rotated_a;
}

// Rotates the 8 pairs from `pair` on. x and out are the rotary part of one head.
DEVICE void rotate_unit(const ja_rope_params *p, format f, const void *x, void *out, int64_t pair,
                        int64_t position) {
  // The pairs are two neighbouring packets, or the same packet of each half.
  const int64_t first = p->interleaved ? 2 * pair : pair;
  const int64_t second = first + (p->interleaved ? (int64_t)JA_PACKET : p->pairs);
  const int64_t end = 2 * p->pairs, first_end = p->interleaved ? end : p->pairs;
  const packet loaded[2] = {load_packet(f, x, first, first_end), load_packet(f, x, second, end)};

  const bool known = position >= 0 && position < p->table_rows;
  const format table = format_of(JA_F32, f.aligned);
  float cos_values[JA_PACKET], sin_values[JA_PACKET], values[2 * JA_PACKET];
  load_values(table, row_of(table, p->cos, position), pair, known ? p->pairs : 0, cos_values);
  load_values(table, row_of(table, p->sin, position), pair, known ? p->pairs : 0, sin_values);
  const float sin_factor = known ? p->sin_sign : ja_float_of(0x7fc00000);  // NaN

  UNROLL for (int i = 0; i < 2 * JA_PACKET; ++i) {
    values[i] = value_at(f.type, &loaded[i / JA_PACKET], i % JA_PACKET);
  }
  if (p->interleaved) {
    UNROLL for (int i = 0; i < JA_PACKET; ++i) {
      rotate(&values[2 * i], &values[2 * i + 1], cos_values[i], sin_values[i] * sin_factor);
    }
  } else {
    UNROLL for (int i = 0; i < JA_PACKET; ++i) {
      rotate(&values[i], &values[JA_PACKET + i], cos_values[i], sin_values[i] * sin_factor);
    }
  }
  store_values(f, out, first, first_end, values);
  store_values(f, out, second, end, values + JA_PACKET);
}

DEVICE void rope(const ja_rope_params *p, format f) {
  int64_t row, item;
  if (!find_item(p->grid, &row, &item)) return;
  const int64_t batch = row / p->tokens, token = row % p->tokens;
  const int64_t head = (uint32_t)item / p->units, unit = (uint32_t)item % p->units;
  const bool rotates = unit < p->rotary_units;
  const int64_t start = rotates ? p->rotary_start : p->pass_start;
  const void *x = element_at(f.type, head_of(f, p->x, batch, token, head), start);
  void *out = element_at(f.type, head_of(f, p->out, batch, token, head), start);

  if (rotates) {
    const int64_t index = batch * p->position_strides[0] + token * p->position_strides[1];
    rotate_unit(p, f, x, out, unit * JA_PACKET, p->positions ? p->positions[index] : token);
    return;
  }
  const int64_t first = (unit - p->rotary_units) * 2 * JA_PACKET, second = first + JA_PACKET;
  const packet loaded[2] = {load_packet(f, x, first, p->passing),
                            load_packet(f, x, second, p->passing)};
  store_packet(f, out, first, p->passing, loaded[0]);
  store_packet(f, out, second, p->passing, loaded[1]);
}

#define DEFINE(name, type, aligned)               \
  KERNEL(JA_BLOCK) name(const ja_rope_params p) { \
    ja_take_turn();                               \
    rope(&p, format_of(type, aligned));           \
  }
JA_ROPE_VARIANTS(DEFINE)

KERNEL(JA_BLOCK) ja_fill_rope_tables(const ja_rope_tables_params p) {
  const double one_over_pi = 0.318309886183790671538;
  const format table = format_of(JA_F32, false);
  int64_t position, pair;
  if (!find_item(p.grid, &position, &pair)) return;
  const float *terms = (const float *)row_of(table, p.frequencies, pair);
  double cos_value, sin_value;
  cos_sin_pi((double)position * ((double)terms[0] + terms[1]) * one_over_pi, &cos_value,
             &sin_value);
  ((float *)row_of(table, p.cos, position))[pair] = (float)(p.amplitude * cos_value);
  ((float *)row_of(table, p.sin, position))[pair] = (float)(p.amplitude * sin_value);
}
