#include "distributed/agreement.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <cstring>
#include <map>

namespace torch_npu::distributed {
namespace {

// A rank's record is two texts, then what it sends and what it expects. Its size does not depend on the call.
constexpr int64_t kTextWords = 16;
constexpr size_t kTextBytes = kTextWords * sizeof(int64_t);

std::string read_text(const int64_t* words) {
  const auto* text = reinterpret_cast<const char*>(words);
  return {text, strnlen(text, kTextBytes)};
}

// As in "ranks 0, 2: all_reduce ...; rank 1: broadcast ...".
std::string list_calls(const int64_t* records, int64_t ranks, int64_t words) {
  std::map<std::string, std::vector<int64_t>> callers;
  std::vector<std::string> in_order;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const std::string call = read_text(records + rank * words) + read_text(records + rank * words + kTextWords);
    if (callers[call].empty()) {
      in_order.push_back(call);
    }
    callers[call].push_back(rank);
  }
  std::string text;
  for (const std::string& call : in_order) {
    text += c10::str(text.empty() ? "" : "; ", callers[call].size() > 1 ? "ranks " : "rank ",
                     c10::Join(", ", callers[call]), " called ", call);
  }
  return text;
}

}  // namespace

void agree(Transport& transport, const Intent& intent) {
  const int64_t ranks = transport.size();
  const int64_t words = 2 * kTextWords + 2 * ranks;
  const at::Tensor own = at::zeros({words}, at::kLong);
  auto* record = own.data_ptr<int64_t>();
  intent.call.copy(reinterpret_cast<char*>(record), kTextBytes);
  intent.detail.copy(reinterpret_cast<char*>(record + kTextWords), kTextBytes);
  std::ranges::copy(intent.expects, std::ranges::copy(intent.sends, record + 2 * kTextWords).out);

  const at::Tensor all = at::empty({ranks * words}, at::kLong);
  transport.all_gather(all, own);
  const int64_t* records = all.const_data_ptr<int64_t>();
  for (int64_t from = 0; from < ranks; ++from) {
    TORCH_CHECK(std::memcmp(records, records + from * words, kTextBytes) == 0,
                "Detected a mismatch between collectives on ranks: ", list_calls(records, ranks, words));
  }
  for (int64_t from = 0; from < ranks; ++from) {
    for (int64_t to = 0; to < ranks; ++to) {
      const int64_t sent = records[from * words + 2 * kTextWords + to];
      const int64_t expected = records[to * words + 2 * kTextWords + ranks + from];
      TORCH_CHECK(sent == expected, "Detected a mismatch between collectives on ranks: rank ", to, " expected ",
                  expected, " elements from rank ", from, ", which has ", sent, " for it; ",
                  list_calls(records, ranks, words));
    }
  }
}

}  // namespace torch_npu::distributed
