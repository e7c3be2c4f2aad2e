/* The C API: C99 over the C++ API, whose headers say more about each operation.
 *
 * A function that can fail returns a status, and on failure leaves its outputs as they were.
 * Handles are immutable, may be shared between threads, and do not depend on each other. A context
 * or an options pointer may be null for the defaults. Devices are named "cpu", "cuda:1", "xe". */

#pragma once

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C. */

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "nybble/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors ---- */

typedef enum nybble_status {
  NYBBLE_OK,
  NYBBLE_INVALID_ARGUMENT,
  NYBBLE_BAD_FILE,
  NYBBLE_UNSUPPORTED,
  NYBBLE_NO_DEVICE,
  NYBBLE_OUT_OF_MEMORY,
  NYBBLE_DEVICE_FAILURE,
  NYBBLE_OTHER_FAILURE
} nybble_status;

/* The message of this thread's latest failure, or "". Its next failure overwrites it. */
NYBBLE_API const char* nybble_last_error(void);
NYBBLE_API const char* nybble_version(void);

/* ---- Threads and streams ---- */

typedef void (*nybble_task)(void* argument, int index);

/* The caller's threads. `run` calls task(argument, i) once for each i in [0, count), in any order
 * on any threads, and returns when all have ended. */
typedef struct nybble_thread_pool {
  void* self;
  int concurrency;
  void (*run)(void* self, int count, nybble_task task, void* argument);
} nybble_thread_pool;

typedef struct nybble_context {
  void* stream;                   /* A cudaStream_t or cl_command_queue, or null. */
  const nybble_thread_pool* pool; /* Null uses nybble's own threads. */
} nybble_context;

/* Sets the number of nybble's own threads. 0 restores the default. */
NYBBLE_API nybble_status nybble_set_num_threads(int count);
NYBBLE_API int nybble_num_threads(void);

/* ---- Devices and their memory ---- */

typedef struct nybble_device_info {
  char name[16];
  char model[128];
  char path[32]; /* The kernels in use: "avx512", "sm_90". */
  int32_t cores;
} nybble_device_info;

/* Counts the devices that are present, and describes up to `capacity` of them, the CPU first. */
NYBBLE_API nybble_status nybble_devices(nybble_device_info* devices, size_t capacity,
                                        size_t* count);

typedef struct nybble_buffer nybble_buffer;

NYBBLE_API nybble_status nybble_allocate(const char* device, size_t size, nybble_buffer** result);
/* Shares a cl_mem. Its data is then an address that stands for it in calls on an Xe device. */
NYBBLE_API nybble_status nybble_share_opencl_buffer(void* memory, nybble_buffer** result);
NYBBLE_API void* nybble_buffer_data(const nybble_buffer* buffer);
NYBBLE_API void nybble_buffer_free(nybble_buffer* buffer);

/* Copies to, from or within a device. Host memory at either end is free to use on return. */
NYBBLE_API nybble_status nybble_copy(const char* device, void* to, const void* from, size_t size,
                                     const nybble_context* context);
NYBBLE_API nybble_status nybble_synchronize(const char* device, const nybble_context* context);

/* ---- Arrays that the caller owns ---- */

/* Matrices and vectors take the first three; raw tensors take all. */
enum {
  NYBBLE_F32,
  NYBBLE_F16,
  NYBBLE_BF16,
  NYBBLE_F64,
  NYBBLE_U8,
  NYBBLE_I8,
  NYBBLE_U16,
  NYBBLE_I16,
  NYBBLE_U32,
  NYBBLE_I32,
  NYBBLE_U64,
  NYBBLE_I64,
  NYBBLE_E4M3,
  NYBBLE_E5M2,
  NYBBLE_E8M0,
  NYBBLE_BOOL
};

/* Row-major, with `stride` elements from one row to the next. */
typedef struct nybble_matrix {
  const void* data;
  int32_t type;
  int64_t rows, cols, stride;
} nybble_matrix;

typedef struct nybble_mutable_matrix {
  void* data;
  int32_t type;
  int64_t rows, cols, stride;
} nybble_mutable_matrix;

typedef struct nybble_vector {
  const void* data;
  int32_t type;
  int64_t size;
} nybble_vector;

enum { NYBBLE_MAX_RANK = 8 };

/* Contiguous, row-major, in host memory unless a function says otherwise. */
typedef struct nybble_tensor {
  const char* name;
  const void* data;
  int32_t type;
  int32_t rank;
  int64_t shape[NYBBLE_MAX_RANK];
} nybble_tensor;

typedef struct nybble_number {
  const char* name;
  double value;
} nybble_number;

/* ---- Quantized matrices, in host memory ---- */

typedef struct nybble_quantized nybble_quantized;

enum { NYBBLE_ROW_FACTOR_NONE, NYBBLE_ROW_FACTOR_MULTIPLIES, NYBBLE_ROW_FACTOR_DIVIDES };

/* All there is to know about an [N,K] weight but its values. */
typedef struct nybble_spec {
  char format[64];
  int64_t rows, cols;
  int32_t row_factor;
  int64_t permuted_cols;
} nybble_spec;

enum {
  NYBBLE_SCALE_STANDARD,
  NYBBLE_SCALE_NO_CLIPPING,
  NYBBLE_SCALE_LEAST_ERROR,
  NYBBLE_SCALE_CUTLASS,
  NYBBLE_SCALE_TORCHAO
};

typedef struct nybble_quantize_options {
  size_t struct_size;
  int32_t scale_rule;
  float global_scale; /* For nvfp4. 0 derives it from the weights. */
  nybble_context context;
} nybble_quantize_options;

NYBBLE_API nybble_status nybble_quantize(const nybble_matrix* weights, const char* format,
                                         const nybble_quantize_options* options,
                                         nybble_quantized** result);
/* Imports what is already quantized. nybble/import.hpp lists the conventions and their names. */
NYBBLE_API nybble_status nybble_from_tensors(const char* convention, const nybble_tensor* tensors,
                                             size_t tensor_count, const nybble_number* numbers,
                                             size_t number_count, const nybble_context* context,
                                             nybble_quantized** result);
NYBBLE_API nybble_status nybble_quantized_spec(const nybble_quantized* matrix, nybble_spec* spec);
/* Writes the weights. `count` must be N * K. */
NYBBLE_API nybble_status nybble_dequantize(const nybble_quantized* matrix, float* weights,
                                           size_t count, const nybble_context* context);
NYBBLE_API void nybble_quantized_free(nybble_quantized* matrix);

/* Shards and fused projections. Every weight keeps its exact value. */
NYBBLE_API nybble_status nybble_slice_rows(const nybble_quantized* matrix, int64_t begin,
                                           int64_t end, const nybble_context* context,
                                           nybble_quantized** result);
NYBBLE_API nybble_status nybble_slice_cols(const nybble_quantized* matrix, int64_t begin,
                                           int64_t end, const nybble_context* context,
                                           nybble_quantized** result);
NYBBLE_API nybble_status nybble_concatenate(nybble_quantized* const* parts, size_t count,
                                            const nybble_context* context,
                                            nybble_quantized** result);
NYBBLE_API nybble_status nybble_interleave(const nybble_quantized* gate, const nybble_quantized* up,
                                           const nybble_context* context,
                                           nybble_quantized** result);

/* ---- Checkpoints: what these hand out by pointer lives as long as the checkpoint ---- */

typedef struct nybble_checkpoint nybble_checkpoint;

enum { NYBBLE_LAYER_QUANTIZED, NYBBLE_LAYER_FLOAT, NYBBLE_LAYER_UNSUPPORTED };
enum { NYBBLE_NO_EXPERT = -1 };

typedef struct nybble_layer_info {
  const char* name;
  const char* source; /* How the file stores it: "gptq", "q4_k", "bf16". */
  const char* reason; /* Why it is unsupported. */
  int32_t kind;
  int64_t rows, cols;
  int64_t experts; /* How many matrices are stacked, or 0 for a plain layer. */
} nybble_layer_info;

/* Opens a Hugging Face folder, a .safetensors file or a .gguf file. */
NYBBLE_API nybble_status nybble_checkpoint_open(const char* path, nybble_checkpoint** result);
NYBBLE_API size_t nybble_checkpoint_layer_count(const nybble_checkpoint* checkpoint);
NYBBLE_API nybble_status nybble_checkpoint_layer(const nybble_checkpoint* checkpoint, size_t index,
                                                 nybble_layer_info* layer);
NYBBLE_API nybble_status nybble_checkpoint_load(const nybble_checkpoint* checkpoint,
                                                const char* layer, int64_t expert,
                                                const nybble_context* context,
                                                nybble_quantized** result);
/* The size is 0 if the layer has no bias. */
NYBBLE_API nybble_status nybble_checkpoint_bias(const nybble_checkpoint* checkpoint,
                                                const char* layer, int64_t expert,
                                                nybble_vector* bias);
/* Any tensor, as it is stored. Its name is `name` itself. */
NYBBLE_API nybble_status nybble_checkpoint_tensor(const nybble_checkpoint* checkpoint,
                                                  const char* name, nybble_tensor* tensor);
NYBBLE_API void nybble_checkpoint_free(nybble_checkpoint* checkpoint);

/* ---- Packed matrices, on a device ---- */

typedef struct nybble_packed nybble_packed;

/* The alignment that memory from the caller must have. */
enum { NYBBLE_PACKED_ALIGNMENT = 64 };

NYBBLE_API nybble_status nybble_packed_size(const nybble_spec* spec, const char* device,
                                            size_t* size);
NYBBLE_API nybble_status nybble_pack(const nybble_quantized* matrix, const char* device,
                                     const nybble_context* context, nybble_packed** result);
/* The result of these two views the caller's memory, which must outlive it. */
NYBBLE_API nybble_status nybble_pack_into(const nybble_quantized* matrix, const char* device,
                                          void* memory, size_t size, const nybble_context* context,
                                          nybble_packed** result);
NYBBLE_API nybble_status nybble_packed_view(const nybble_spec* spec, const char* device,
                                            const void* memory, size_t size,
                                            nybble_packed** result);
NYBBLE_API nybble_status nybble_packed_spec(const nybble_packed* matrix, nybble_spec* spec);
NYBBLE_API nybble_status nybble_unpack(const nybble_packed* matrix, const nybble_context* context,
                                       nybble_quantized** result);
NYBBLE_API void nybble_packed_free(nybble_packed* matrix);

/* ---- Quantized tensors that a CUDA GPU packs where they lie ---- */

typedef struct nybble_tensors nybble_tensors;

/* As nybble_from_tensors, but each tensor may also be on `device`, and stays the caller's. */
NYBBLE_API nybble_status nybble_view_tensors(const char* convention, const nybble_tensor* tensors,
                                             size_t tensor_count, const nybble_number* numbers,
                                             size_t number_count, const char* device,
                                             const nybble_context* context,
                                             nybble_tensors** result);
NYBBLE_API nybble_status nybble_tensors_spec(const nybble_tensors* tensors, nybble_spec* spec);
/* Both pack for that device, in the order of the context's stream. */
NYBBLE_API nybble_status nybble_pack_tensors(const nybble_tensors* tensors,
                                             const nybble_context* context, nybble_packed** result);
NYBBLE_API nybble_status nybble_pack_tensors_into(const nybble_tensors* tensors, void* memory,
                                                  size_t size, const nybble_context* context,
                                                  nybble_packed** result);
NYBBLE_API void nybble_tensors_free(nybble_tensors* tensors);

/* ---- Block-scaled matrices, in the caller's memory on a device ---- */

enum { NYBBLE_SCALES_PLAIN, NYBBLE_SCALES_SWIZZLED };

/* nybble_describe_scaled starts one. An input's codes and scales are only read. */
typedef struct nybble_scaled {
  void* codes;
  void* scales;
  int64_t rows, cols;
  int64_t stride; /* Bytes from one row of codes to the next. */
  int32_t layout;
  int32_t global_divides; /* As CUTLASS's norm constant does. */
  float global_scale;
  const float* device_global_scale; /* If set, is read in its place when a kernel runs. */
  int32_t parsed[8];                /* The format and the device. */
} nybble_scaled;

/* Rows without padding, plain scales, a global scale of 1, and no memory yet. */
NYBBLE_API nybble_status nybble_describe_scaled(const char* format, const char* device,
                                                int64_t rows, int64_t cols, nybble_scaled* result);
/* The bytes that `scales` must have. */
NYBBLE_API nybble_status nybble_scales_size(const nybble_scaled* matrix, size_t* size);
/* Rounds floats on the device. The rule is NYBBLE_SCALE_CUTLASS or NYBBLE_SCALE_TORCHAO. */
NYBBLE_API nybble_status nybble_quantize_into(const nybble_matrix* from, const nybble_scaled* to,
                                              int32_t scale_rule, const nybble_context* context);
/* Writes, on the device of `kind`, the global scale at which the floats just fit its format. */
NYBBLE_API nybble_status nybble_find_global_scale(const nybble_matrix* floats,
                                                  const nybble_scaled* kind, float* to,
                                                  const nybble_context* context);

/* ---- Products ---- */

enum {
  NYBBLE_IDENTITY,
  NYBBLE_RELU,
  NYBBLE_GELU,
  NYBBLE_GELU_TANH,
  NYBBLE_SILU,
  NYBBLE_CLAMPED_SWIGLU
};
enum { NYBBLE_EXACT, NYBBLE_FAST };

/* D = activation(alpha * A * B^T + beta * C + bias), with all memory on B's device. */
typedef struct nybble_problem {
  size_t struct_size;
  nybble_matrix a;            /* [M,K] */
  const nybble_packed* b;     /* [N,K] */
  nybble_mutable_matrix d;    /* [M,N] */
  float alpha, beta;          /* C is not read if beta is 0. */
  const float* device_alpha;  /* Null, or a further factor, read when the kernel runs. */
  nybble_matrix c;            /* [M,N]. May be D itself; a stride of 0 repeats a row. */
  nybble_vector bias;         /* [N], or empty. */
  int32_t activation;         /* One of NYBBLE_IDENTITY to NYBBLE_CLAMPED_SWIGLU. */
  int32_t gated;              /* B's rows alternate between gate and up, and D is [M,N/2]. */
  const int32_t* device_rows; /* Null, or how many rows to write, read when the kernel runs. */
  float limit;                /* Of NYBBLE_CLAMPED_SWIGLU. */
  nybble_vector norm_weight;  /* [K] for an RMSNorm of A, or empty. */
  float norm_epsilon, norm_weight_offset;
  /* Each, if set, takes the place of a, b or d. */
  const nybble_scaled *scaled_a, *scaled_b, *scaled_d;
} nybble_problem;

typedef struct nybble_options {
  size_t struct_size;
  int32_t precision;
  int32_t batch_invariant;
  nybble_context context;
  void* workspace; /* Scratch memory on the device. With a size of 0, nybble finds its own. */
  size_t workspace_size;
} nybble_options;

/* Computes a group of problems on one device. Nothing is computed unless all are valid. */
NYBBLE_API nybble_status nybble_matmul(const nybble_problem* problems, size_t count,
                                       const nybble_options* options);
/* A size that serves these problems, and any with fewer rows. Their data may be null. */
NYBBLE_API nybble_status nybble_workspace_size(const nybble_problem* problems, size_t count,
                                               const nybble_options* options, size_t* size);
/* Writes the names of the kernels that would run, joined by " + " and cut to `capacity` bytes. */
NYBBLE_API nybble_status nybble_kernel_name(const nybble_problem* problems, size_t count,
                                            const nybble_options* options, char* name,
                                            size_t capacity);

/* ---- Groups whose shapes and pointers are in the device's memory ---- */

/* Strides count elements for floats, and bytes for codes. */
typedef struct nybble_group_member {
  int32_t m, n, k, permuted_cols;
  float alpha, beta;
  const void *a, *b, *c, *bias;
  void* d;
  const void *a_scales, *b_scales;
  void* d_scales;
  int64_t a_stride, b_stride, c_stride, d_stride;
} nybble_group_member;

typedef struct nybble_device_group {
  const nybble_problem* pattern; /* All that the members share. */
  const nybble_group_member* members;
  int64_t count;
  int64_t max_m, max_n, max_k; /* A member with a size above these, or below 1, is skipped. */
} nybble_device_group;

NYBBLE_API nybble_status nybble_group_member_of(const nybble_problem* problem,
                                                nybble_group_member* member);
NYBBLE_API nybble_status nybble_matmul_device_group(const nybble_device_group* group,
                                                    const nybble_options* options);
NYBBLE_API nybble_status nybble_device_group_workspace_size(const nybble_device_group* group,
                                                            const nybble_options* options,
                                                            size_t* size);
/* Names the kernel that takes a member of the largest sizes. */
NYBBLE_API nybble_status nybble_device_group_kernel_name(const nybble_device_group* group,
                                                         const nybble_options* options, char* name,
                                                         size_t capacity);

/* ---- Experts: nybble/experts.hpp defines slots and positions ---- */

typedef struct nybble_experts nybble_experts;

NYBBLE_API nybble_status nybble_pack_experts(nybble_quantized* const* experts, size_t count,
                                             const char* device, const nybble_context* context,
                                             nybble_experts** result);
/* The bytes from one expert to the next. nybble_pack_into may fill each in turn, for the view. */
NYBBLE_API nybble_status nybble_expert_stride(const nybble_spec* spec, const char* device,
                                              size_t* stride);
NYBBLE_API nybble_status nybble_experts_view(const nybble_spec* spec, size_t count,
                                             const char* device, const void* memory, size_t size,
                                             nybble_experts** result);
NYBBLE_API void nybble_experts_free(nybble_experts* experts);

typedef struct nybble_routing {
  int64_t tokens, top_k;
  const void* ids;           /* [tokens, top_k] */
  int32_t id_type;           /* NYBBLE_I32 or NYBBLE_I64. */
  const int32_t* expert_map; /* Null, or the expert of each id below map_size. */
  int64_t map_size;
} nybble_routing;

typedef struct nybble_expert_order {
  int64_t tokens, top_k, experts;
  int32_t* offsets;           /* [experts + 1] */
  int32_t *slots, *positions; /* [tokens * top_k] each. */
} nybble_expert_order;

/* Experts, and what follows their product. */
typedef struct nybble_expert_stage {
  const nybble_experts* b;
  nybble_matrix bias; /* [experts,N], or empty. */
  int32_t activation, gated;
  float limit;
} nybble_expert_stage;

typedef struct nybble_expert_problem {
  nybble_matrix a; /* [tokens,K] if gather, and else [slots,K]. */
  int32_t gather;
  nybble_expert_stage stage;
  nybble_expert_order order;
  nybble_mutable_matrix d; /* [slots,N] */
} nybble_expert_problem;

typedef struct nybble_mixture {
  nybble_matrix x; /* [tokens,H] */
  nybble_routing routing;
  nybble_matrix weights; /* [tokens,top_k] */
  nybble_expert_stage gate_up;
  const nybble_experts* down;
  nybble_matrix down_bias;
  nybble_mutable_matrix y; /* May be x. */
} nybble_mixture;

NYBBLE_API nybble_status nybble_sort_by_expert(const char* device, const nybble_routing* routing,
                                               const nybble_expert_order* order,
                                               const nybble_context* context);
NYBBLE_API nybble_status nybble_matmul_experts(const nybble_expert_problem* problem,
                                               const nybble_options* options);
NYBBLE_API nybble_status nybble_experts_workspace_size(const nybble_expert_problem* problem,
                                                       const nybble_options* options, size_t* size);
NYBBLE_API nybble_status nybble_combine_experts(const char* device, const nybble_matrix* outputs,
                                                const nybble_expert_order* order,
                                                const nybble_matrix* weights,
                                                const nybble_mutable_matrix* y,
                                                const nybble_context* context);
NYBBLE_API nybble_status nybble_run_mixture(const nybble_mixture* layer,
                                            const nybble_options* options);
NYBBLE_API nybble_status nybble_mixture_workspace_size(const nybble_mixture* layer,
                                                       const nybble_options* options, size_t* size);

/* Start each descriptor from these. They record its size, so that it can grow at its end. */

static inline nybble_problem nybble_default_problem(void) {
  nybble_problem problem;
  memset(&problem, 0, sizeof problem);
  problem.struct_size = sizeof problem;
  problem.alpha = 1;
  problem.limit = 7;
  return problem;
}

static inline nybble_options nybble_default_options(void) {
  nybble_options options;
  memset(&options, 0, sizeof options);
  options.struct_size = sizeof options;
  return options;
}

static inline nybble_quantize_options nybble_default_quantize_options(void) {
  nybble_quantize_options options;
  memset(&options, 0, sizeof options);
  options.struct_size = sizeof options;
  return options;
}

/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */

#ifdef __cplusplus
}
#endif
