#pragma once

#include <functional>
#include <map>
#include <type_traits>
#include <utility>
#include <vector>

namespace nybble {

/// Sorts by `key`, and keeps the order of equals. GCC 12's `std::stable_sort` calls a deprecated
/// function, of which Clang warns.
template <class Item, class Key>
void sort_stably(std::vector<Item>& items, const Key& key) {
  std::multimap<std::decay_t<std::invoke_result_t<Key, Item&>>, Item> sorted;
  for (Item& item : items) {
    const auto place = std::invoke(key, item);
    sorted.emplace(place, std::move(item));
  }
  items.clear();
  for (auto& [place, item] : sorted) items.push_back(std::move(item));
}

}  // namespace nybble
