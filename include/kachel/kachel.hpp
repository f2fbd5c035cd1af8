// Kachel's host interface. All of it is safe to call from several threads, except that nothing else may use a weight
// during its update().
#pragma once

#include "kachel/host/attention.hpp"
#include "kachel/host/conv.hpp"
#include "kachel/host/decoder.hpp"
#include "kachel/host/join.hpp"
#include "kachel/host/kv_cache.hpp"
#include "kachel/host/linear.hpp"
#include "kachel/host/map.hpp"
#include "kachel/host/matmul.hpp"
#include "kachel/host/moe.hpp"
#include "kachel/host/ops.hpp"
#include "kachel/host/pool.hpp"
