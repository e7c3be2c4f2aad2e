// The stages before and after the experts' products.

typedef struct {
  global const uchar* ids;
  bool long_ids;
  global const uchar* map;  ///< May be null.
  long map_size;
  int experts;
} Router;

/// A slot that has no expert gets the one after the last.
INLINE int expert_of(const Router* router, int slot) {
  long id = router->long_ids ? ((global const long*)router->ids)[slot] : int_at(router->ids, slot);
  if (router->map != 0) id = id >= 0 && id < router->map_size ? int_at(router->map, id) : -1;
  return id >= 0 && id < router->experts ? id : router->experts;
}

/// A work-group for each expert, and one for the slots that have none. Each counts the slots that
/// come before its own, so none depends on another.
STEP_KERNEL void sort_by_expert(ADDRESS(ids), int long_ids, ADDRESS(map), long map_size, int count,
                                ADDRESS(offsets), ADDRESS(slots), ADDRESS(positions)) {
  const Router router = {AT(ids), long_ids, AT_OR_NULL(map), map_size, get_num_groups(0) - 1};
  const int expert = get_group_id(0);
  const int item = get_local_id(0);
  const int share = ceil_div(count, STEP_ITEMS);
  const int begin = min((long)item * share, (long)count);
  const int end = min((long)begin + share, (long)count);
  int earlier = 0;
  int own = 0;
  for (int slot = begin; slot < end; ++slot) {
    const int chosen = expert_of(&router, slot);
    earlier += chosen < expert;
    own += chosen == expert;
  }
  const int offset = work_group_reduce_add(earlier);
  int position = offset + work_group_scan_exclusive_add(own);
  if (item == 0) ((global int*)AT(offsets))[expert] = offset;

  const bool exists = expert < router.experts;
  for (int slot = begin; slot < end && own != 0; ++slot) {
    if (expert_of(&router, slot) != expert) continue;
    ((global int*)AT(positions))[slot] = exists ? position : -1;
    ((global int*)AT(slots))[position++] = exists ? slot : -1;
  }
}

/// A work-group takes neighbouring columns of one token.
STEP_KERNEL void combine_experts(MATRIX_PARAMETERS(outputs), ADDRESS(positions),
                                 MATRIX_PARAMETERS(weights), MATRIX_PARAMETERS(y)) {
  const Matrix outputs = MATRIX(outputs);
  const Matrix weights = MATRIX(weights);
  const Matrix y = MATRIX(y);
  const int token = get_group_id(0);
  const int col = get_group_id(1) * STEP_ITEMS + get_local_id(0);
  if (col >= y.is.cols) return;
  float sum = 0;
  for (int choice = 0; choice < weights.is.cols; ++choice) {
    const int position = int_at(AT(positions), (long)token * weights.is.cols + choice);
    if (position < 0) continue;
    sum = fma(float_element_at(&weights, token, choice), float_element_at(&outputs, position, col),
              sum);
  }
  store_float(y.data, y.is.type, token * y.is.stride + col, sum);
}
