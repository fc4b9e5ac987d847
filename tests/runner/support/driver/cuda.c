/* A stub libcuda.so.1. Each device has one context, the primary one. Functions named stub* are for stub_gpu.py. */
#include "fleet.h"

enum { CONTEXT_MIB = 600, MAX_DEPTH = 16, EXCLUSIVE_PROCESS = 3 };

#define STATUSES(X)                                                                                     \
    X(INVALID_VALUE, 1, "invalid argument")                                                             \
    X(OUT_OF_MEMORY, 2, "out of memory")                                                                \
    X(NOT_INITIALIZED, 3, "initialization error")                                                       \
    X(DEVICE_UNAVAILABLE, 46, "CUDA-capable device(s) is/are busy or unavailable")                      \
    X(NO_DEVICE, 100, "no CUDA-capable device is detected")                                             \
    X(INVALID_DEVICE, 101, "invalid device ordinal")                                                    \
    X(INVALID_CONTEXT, 201, "invalid device context")                                                   \
    X(INVALID_PTX, 218, "a PTX JIT compilation failed")                                                 \
    X(JIT_COMPILER_NOT_FOUND, 221, "PTX JIT compiler library not found")                                \
    X(JIT_COMPILATION_DISABLED, 223, "PTX JIT compilation was disabled")                                \
    X(NOT_FOUND, 500, "named symbol not found")                                                         \
    X(ILLEGAL_ADDRESS, 700, "an illegal memory access was encountered")                                 \
    X(CONTEXT_IS_DESTROYED, 709, "context is destroyed")                                                \
    X(SYSTEM_DRIVER_MISMATCH, 803, "system has unsupported display driver / cuda driver combination")   \
    X(STREAM_CAPTURE_UNSUPPORTED, 900, "operation not permitted when stream is capturing")              \
    X(STREAM_CAPTURE_INVALIDATED, 901, "operation failed due to a previous error during capture")       \
    X(STREAM_CAPTURE_IMPLICIT, 906, "operation would make the legacy stream depend on a capturing one") \
    X(UNKNOWN, 999, "unknown error")

#define AS_CONSTANT(name, code, text) name = code,
#define AS_NAME(name, code, text) case code: *into = "CUDA_ERROR_" #name; return OK;
#define AS_TEXT(name, code, text) case code: *into = text; return OK;
enum { OK, STATUSES(AS_CONSTANT) };

enum { NO_CAPTURE, BLOCKING_CAPTURE, NON_BLOCKING_CAPTURE, BROKEN_CAPTURE };

typedef struct {
    int row, references, slot, held_mib, error, capture;
} Context;

static Context devices[MAX_GPUS];
static int device_count;
static pid_t initialised_in;
static __thread Context *stack[MAX_DEPTH];
static __thread int depth;

#define ENTER                                               \
    if (initialised_in != getpid()) return NOT_INITIALIZED; \
    READ_FLEET

#define ENTER_DEVICE                                                 \
    ENTER;                                                           \
    if (device < 0 || device >= device_count) return INVALID_DEVICE; \
    Context *context = &devices[device]

#define ENTER_CONTEXT                                      \
    ENTER;                                                 \
    Context *context = stack[depth];                       \
    if (!context) return INVALID_CONTEXT;                  \
    if (!context->references) return CONTEXT_IS_DESTROYED; \
    if (is_lost(&fleet, context->row)) return UNKNOWN;     \
    if (context->error) return context->error

int cuGetErrorName(int status, const char **into) {
    switch (status) { STATUSES(AS_NAME) }
    *into = NULL;
    return INVALID_VALUE;
}

int cuGetErrorString(int status, const char **into) {
    switch (status) { STATUSES(AS_TEXT) }
    *into = NULL;
    return INVALID_VALUE;
}

/* The cards as CUDA numbers them: the newest first, unless bus order is asked for. */
static int order_cards(const Fleet *fleet, int *rows) {
    const char *order = getenv("CUDA_DEVICE_ORDER");
    int by_bus = order && !strcmp(order, "PCI_BUS_ID"), count = 0;
    for (int row = 0; row < fleet->count; row++) {
        if (fleet->gpus[row].parent >= 0 || is_lost(fleet, row)) continue;
        int at = count++;
        for (; at && !by_bus && fleet->gpus[rows[at - 1]].major < fleet->gpus[row].major; at--) rows[at] = rows[at - 1];
        rows[at] = row;
    }
    return count;
}

static int find_row(const Fleet *fleet, const char *entry, const int *cards, int card_count) {
    entry += strspn(entry, " ");
    if (*entry >= '0' && *entry <= '9') return atoi(entry) < card_count ? cards[atoi(entry)] : -1;
    int found = -1, matches = 0;
    for (int row = 0; row < fleet->count && strlen(entry) > 4; row++) {
        if (strncmp(fleet->gpus[row].uuid, entry, strlen(entry)) || is_lost(fleet, row)) continue;
        found = row;
        matches++;
    }
    return matches == 1 ? found : -1;
}

static int list_visible(const Fleet *fleet, int *rows) {
    const char *wanted = fleet->overridden ? fleet->shown : getenv("CUDA_VISIBLE_DEVICES");
    if (!wanted) return order_cards(fleet, rows);
    int cards[MAX_GPUS], card_count = order_cards(fleet, cards), count = 0;
    char *rest = strdupa(wanted), *entry;
    while (count < MAX_GPUS && (entry = strsep(&rest, ",")) &&
           (rows[count] = find_row(fleet, entry, cards, card_count)) >= 0)
        count++;
    return count;
}

/* A card in MIG mode stands for its first slice, and a process that sees a slice sees nothing else. */
int cuInit(unsigned flags) {
    if (initialised_in) return initialised_in == getpid() ? OK : NOT_INITIALIZED;
    for (volatile long turn = 0; turn < 20000000; turn++) {} /* the real one takes tens of milliseconds */
    READ_FLEET;
    int rows[MAX_GPUS], count = list_visible(&fleet, rows);
    for (int i = 0; i < count; i++)
        for (int j = 0; j < i; j++)
            if (rows[i] == rows[j]) return INVALID_DEVICE;
    for (int i = 0; i < count; i++) {
        int row = rows[i];
        for (int other = fleet.count - 1; other >= 0; other--)
            if (fleet.gpus[other].parent == rows[i]) row = other;
        if (fleet.gpus[row].mig_mode) continue;
        if (fleet.gpus[row].parent >= 0) device_count = count = 0;
        devices[device_count++].row = row;
    }
    if (!device_count) return NO_DEVICE;
    initialised_in = getpid();
    return OK;
}

int cuDriverGetVersion(int *version) {
    READ_FLEET;
    *version = fleet.cuda;
    return OK;
}

int cuDeviceGetCount(int *count) {
    ENTER;
    *count = device_count;
    return OK;
}

int cuDeviceGet(int *into, int device) {
    ENTER_DEVICE;
    *into = context - devices;
    return OK;
}

static int give_uuid(unsigned char *into, const char *text) {
    memset(into, 0, 16);
    for (int digit = 0, at = 4; text[at]; at++) {
        if (text[at] == '-') continue;
        into[digit / 2] = into[digit / 2] << 4 | (text[at] <= '9' ? text[at] - '0' : text[at] - 'a' + 10);
        digit++;
    }
    return OK;
}

int cuDeviceGetUuid(unsigned char *into, int device) {
    ENTER_DEVICE;
    return give_uuid(into, fleet.gpus[card_of(&fleet, context->row)].uuid);
}

int cuDeviceGetUuid_v2(unsigned char *into, int device) {
    ENTER_DEVICE;
    return give_uuid(into, fleet.gpus[context->row].uuid);
}

/* Sets what the context holds. A lock on the folder makes looking and taking one step. */
static int hold(const Fleet *fleet, Context *context, int mib) {
    char path[PATH_MAX];
    int folder = open(beside_library(path, "."), O_RDONLY | O_CLOEXEC);
    flock(folder, LOCK_EX);
    if (!context->held_mib)
        for (context->slot = 0; context->slot < SLOTS && slot_holder(context->row, context->slot).mib;) context->slot++;
    int fits = context->slot < SLOTS && mib - context->held_mib <= free_mib(fleet, context->row);
    if (fits) {
        struct flock kept = slot_range(F_RDLCK, context->row, context->slot, mib);
        struct flock rest = slot_range(F_UNLCK, context->row, context->slot, SLOT_MIB - mib);
        rest.l_start += mib;
        if (mib) fcntl(ledger(), F_SETLK, &kept);
        fcntl(ledger(), F_SETLK, &rest);
        context->held_mib = mib;
    }
    flock(folder, LOCK_UN);
    close(folder);
    return fits ? OK : OUT_OF_MEMORY;
}

int cuDevicePrimaryCtxRetain(Context **into, int device) {
    ENTER_DEVICE;
    if (is_lost(&fleet, context->row)) return UNKNOWN;
    const Gpu *gpu = &fleet.gpus[context->row];
    if (!context->references && gpu->compute_mode == EXCLUSIVE_PROCESS && free_mib(&fleet, context->row) < gpu->memory_mib)
        return DEVICE_UNAVAILABLE;
    if (!context->references && hold(&fleet, context, CONTEXT_MIB)) return OUT_OF_MEMORY;
    context->references++;
    *into = context;
    return OK;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    ENTER_DEVICE;
    if (!context->references) return INVALID_CONTEXT;
    if (--context->references) return OK;
    context->error = context->capture = 0;
    return hold(&fleet, context, 0);
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    ENTER_DEVICE;
    *flags = 0;
    *active = context->references > 0;
    return OK;
}

int cuCtxGetCurrent(Context **into) {
    if (initialised_in != getpid()) return NOT_INITIALIZED;
    *into = stack[depth];
    return OK;
}

int cuCtxSetCurrent(Context *context) {
    ENTER;
    stack[depth] = context;
    return OK;
}

int cuCtxPushCurrent_v2(Context *context) {
    ENTER;
    if (!context || depth + 1 == MAX_DEPTH) return INVALID_VALUE;
    stack[++depth] = context;
    return OK;
}

int cuCtxPopCurrent_v2(Context **into) {
    ENTER;
    if (!depth) return INVALID_CONTEXT;
    if (into) *into = stack[depth];
    depth--;
    return OK;
}

int cuCtxSynchronize(void) {
    ENTER_CONTEXT;
    if (!context->capture) return OK;
    context->capture = BROKEN_CAPTURE;
    return STREAM_CAPTURE_UNSUPPORTED;
}

/* Only the default streams exist here. The legacy one (0 or 1) notices a capture on any blocking stream. */
int cuStreamIsCapturing(long stream, int *capturing) {
    ENTER_CONTEXT;
    *capturing = 0;
    return stream <= 1 && context->capture == BLOCKING_CAPTURE ? STREAM_CAPTURE_IMPLICIT : OK;
}

int cuModuleLoadData(const char **module, const char *image) {
    ENTER_CONTEXT;
    const char *disabled = getenv("CUDA_DISABLE_PTX_JIT");
    if (disabled && *disabled == '1') return JIT_COMPILATION_DISABLED;
    if (!strstr(image, ".version") || !strstr(image, ".entry")) return INVALID_PTX;
    *module = strdup(image);
    return OK;
}

int cuModuleGetFunction(const char **function, const char *module, const char *name) {
    ENTER_CONTEXT;
    return (*function = strstr(module, name)) ? OK : NOT_FOUND;
}

int cuMemAlloc_v2(void **pointer, size_t size) {
    ENTER_CONTEXT;
    return (*pointer = calloc(1, size)) ? OK : OUT_OF_MEMORY;
}

int cuMemcpyDtoH_v2(void *host, const void *device, size_t size) {
    ENTER_CONTEXT;
    memcpy(host, device, size);
    return OK;
}

/* Every kernel here is f(unsigned *out, unsigned value), and stores value + 1. */
int cuLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared, void *stream, void **arguments, void **extra) {
    ENTER_CONTEXT;
    if (!function || !(grid_x && grid_y && grid_z && block_x && block_y && block_z) || extra) return INVALID_VALUE;
    **(unsigned **)arguments[0] = *(unsigned *)arguments[1] + 1;
    return OK;
}

int stubUse(int device) {
    ENTER_DEVICE;
    int status = context->references ? OK : cuDevicePrimaryCtxRetain(&context, device);
    return status ? status : cuCtxSetCurrent(context);
}

int stubAllocate(int mib) {
    ENTER_CONTEXT;
    return hold(&fleet, context, context->held_mib + mib);
}

int stubFree(void) {
    ENTER;
    for (int i = 0; i < device_count; i++)
        if (devices[i].references) hold(&fleet, &devices[i], CONTEXT_MIB);
    return OK;
}

int stubSpoil(void) {
    ENTER_CONTEXT;
    context->error = ILLEGAL_ADDRESS;
    return OK;
}

int stubLose(int device) {
    ENTER_DEVICE;
    char path[PATH_MAX];
    return close(open(lost_flag(path, &fleet, context->row), O_WRONLY | O_CREAT, 0666)) ? INVALID_VALUE : OK;
}

int stubBeginCapture(int blocking) {
    ENTER_CONTEXT;
    context->capture = blocking ? BLOCKING_CAPTURE : NON_BLOCKING_CAPTURE;
    return OK;
}

int stubEndCapture(void) {
    ENTER_CONTEXT;
    int broken = context->capture == BROKEN_CAPTURE;
    context->capture = NO_CAPTURE;
    return broken ? STREAM_CAPTURE_INVALIDATED : OK;
}
