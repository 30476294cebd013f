// Prints the version of cuTENSOR's headers and of the library that was loaded. Needs no GPU.
#include <cstdio>

#include <cutensor.h>

int main() {
  std::printf("headers %d, library %zu\n", CUTENSOR_VERSION, cutensorGetVersion());
}
