// An NVRTC 12.3 that can only tell its version.

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int nvrtcVersion(int* major, int* minor) {
  *major = 12;
  *minor = 3;
  return 0;
}

void nvrtcGetErrorString() {}
void nvrtcCreateProgram() {}
void nvrtcDestroyProgram() {}
void nvrtcCompileProgram() {}
void nvrtcGetProgramLogSize() {}
void nvrtcGetProgramLog() {}
void nvrtcGetCUBINSize() {}
void nvrtcGetCUBIN() {}
}
// NOLINTEND(readability-identifier-naming)
