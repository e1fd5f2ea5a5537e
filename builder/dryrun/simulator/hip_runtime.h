// As much of HIP as aiter's host code needs to choose an assembly kernel. It describes the GPU, and launches nothing.
#pragma once
#include <algorithm>
#include <cassert>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#define __host__
#define __device__
#define HIP_LAUNCH_PARAM_BUFFER_POINTER ((void*)1)
#define HIP_LAUNCH_PARAM_BUFFER_SIZE ((void*)2)
#define HIP_LAUNCH_PARAM_END ((void*)3)

using hipDevice_t = int;
using hipStream_t = void*;
using hipEvent_t = void*;
using hipModule_t = void*;
using hipFunction_t = void*;
enum hipError_t { hipSuccess, hipErrorInvalidValue };
enum hipMemcpyKind { hipMemcpyHostToDevice, hipMemcpyDeviceToHost };
enum hipDeviceAttribute_t {
    hipDeviceAttributeMaxSharedMemoryPerBlock,
    hipDeviceAttributePciChipId,
    hipDeviceAttributeWarpSize,
};
struct hipDeviceProp_t {
    char gcnArchName[256];
    int multiProcessorCount;
    int warpSize;
};

inline hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int)
{
    std::snprintf(properties->gcnArchName, sizeof properties->gcnArchName, "%s", std::getenv("SIMULATED_ARCH"));
    properties->multiProcessorCount = std::atoi(std::getenv("SIMULATED_CUS"));
    properties->warpSize = 64;
    return hipSuccess;
}

inline hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int)
{
    *value = 0;
    if(attribute == hipDeviceAttributeWarpSize)
        *value = 64;
    if(attribute == hipDeviceAttributeMaxSharedMemoryPerBlock)
        *value = std::atoi(std::getenv("SIMULATED_LDS"));
    return hipSuccess;
}

inline const char* hipGetErrorString(hipError_t) { return "no error"; }

// Each of these gives a value through its first argument.
#define GIVES(name, value)                       \
    template <typename Result, typename... Rest> \
    hipError_t name(Result* result, Rest...)     \
    {                                            \
        *result = (Result)value;                 \
        return hipSuccess;                       \
    }
GIVES(hipGetDevice, 0)
GIVES(hipGetDeviceCount, 1)
GIVES(hipGetFuncBySymbol, 16)
GIVES(hipModuleGetFunction, 16)
GIVES(hipModuleLoad, 16)
GIVES(hipModuleLoadData, 16)
GIVES(hipMalloc, 16)
GIVES(hipMallocAsync, 16)
#undef GIVES

#define SUCCEEDS(name) \
    template <typename... Any> hipError_t name(Any...) { return hipSuccess; }
SUCCEEDS(hipSetDevice)
SUCCEEDS(hipModuleLaunchKernel)
SUCCEEDS(hipModuleUnload)
SUCCEEDS(hipGetLastError)
SUCCEEDS(hipPeekAtLastError)
SUCCEEDS(hipDeviceSynchronize)
SUCCEEDS(hipStreamSynchronize)
SUCCEEDS(hipFree)
SUCCEEDS(hipFreeAsync)
SUCCEEDS(hipMemcpy)
SUCCEEDS(hipMemset)
SUCCEEDS(hipMemsetAsync)
#undef SUCCEEDS

// aiter declares these itself, so they are defined under other names that link as its own.
#define LINKS_AS_(prefix, name) __asm__(#prefix name)
#define LINKS_AS(prefix, name) LINKS_AS_(prefix, name)
inline void* register_binary() LINKS_AS(__USER_LABEL_PREFIX__, "__hipRegisterFatBinary");
inline void unregister_binary() LINKS_AS(__USER_LABEL_PREFIX__, "__hipUnregisterFatBinary");
inline void register_function() LINKS_AS(__USER_LABEL_PREFIX__, "__hipRegisterFunction");
__attribute__((used)) inline void* register_binary() { return (void*)16; }
__attribute__((used)) inline void unregister_binary() {}
__attribute__((used)) inline void register_function() {}
