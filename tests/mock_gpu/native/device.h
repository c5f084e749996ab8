// What the stand-ins for CUDA's libraries share.
#pragma once
#include <functional>
#include <string>

#define EXPORT extern "C" __attribute__((visibility("default")))

// gpu.py maps this struct, field by field.
struct State {
  long executes;     // whether work is done at all; without it, only the host's time is real
  long resident;     // the most blocks of a cooperative launch that are accepted, or 0 for one an SM
  long serialised;   // whether a cooperative launch's blocks run one after another all the same
  long launches;     // of any kind, copies included
  long waits;        // of the host for the device
  long replays;      // of graphs
  long last_graph;   // the nodes in the graph captured last
  long tf32_products;
  long narrow_sums;  // products that cuBLAS was allowed to sum in 16 bits
  long asserted;     // whether a kernel's assertion has failed. As on a GPU, the host learns it when it next waits.
};
EXPORT State mock_state;

// Does `work` now or, while `stream` is being captured, at each replay. Work returns a CUDA error code.
int submit(void* stream, std::function<int()> work);
int fail(int code, const std::string& message);
void* new_handle();
