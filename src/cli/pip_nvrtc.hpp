// Finds NVRTC in NVIDIA's pip packages, which are on no search path of the dynamic loader.
#pragma once

namespace kachel::detail::cli {

/// pip puts this program in PREFIX/bin, and NVRTC in PREFIX/lib/python3.X/site-packages/nvidia/PACKAGE/lib.
void offer_pip_nvrtc();

}  // namespace kachel::detail::cli
