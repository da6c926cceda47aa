// The CUDA sources, compiled for the host so that they are tested where there is no GPU. See launch.h.
#include "cuda/attention.cu"
#include "cuda/copy.cu"
#include "cuda/items.cu"
#include "cuda/kernels.cu"
#include "cuda/sparse.cu"
