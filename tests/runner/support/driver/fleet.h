/* What both stub libraries share: the fleet's description, and the ledger of GPU memory.
 *
 * The ledger is an empty file. A process that holds N MiB holds a lock on N bytes of it, so the kernel does the
 * bookkeeping: the entry dies with the process, a fork does not inherit it, and a reader gets the holder's pid as its
 * own namespace numbers it. Read locks are enough, so the folder may be mounted read-only.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

enum { MAX_GPUS = 64, SLOTS = 128, SLOT_MIB = 1 << 22, MIB = 1 << 20, STRANGER_PID = 4194304 };

typedef struct {
    char uuid[48], name[96];
    int parent; /* a slice's card, else -1 */
    int major, minor, memory_mib, unified, mig_mode, compute_mode, stranger_mib;
} Gpu;

typedef struct {
    char driver[32], shown[1024];
    int cuda, overridden, count;
    int forced, status; /* whether the calling function is told to return `status` at once */
    Gpu gpus[MAX_GPUS];
} Fleet;

typedef struct {
    int pid, mib;
} Holder;

static const char *beside_library(char *path, const char *name) {
    Dl_info info;
    dladdr((void *)beside_library, &info);
    snprintf(path, PATH_MAX, "%.*s/%s", (int)(strrchr(info.dli_fname, '/') - info.dli_fname), info.dli_fname, name);
    return path;
}

static void read_fleet(Fleet *fleet, const char *caller) {
    char path[PATH_MAX], line[2048];
    memset(fleet, 0, sizeof *fleet);
    FILE *file = fopen(beside_library(path, "fleet.tsv"), "re");
    if (!file) return;
    while (fgets(line, sizeof line, file)) {
        char *rest = line;
#define FIELD strsep(&rest, "\t\n")
#define TEXT(into) snprintf(into, sizeof into, "%s", FIELD)
        const char *kind = FIELD;
        if (!strcmp(kind, "driver")) {
            TEXT(fleet->driver);
            fleet->cuda = atoi(FIELD);
        } else if (!strcmp(kind, "show")) {
            fleet->overridden = 1;
            TEXT(fleet->shown);
        } else if (!strcmp(kind, "force") && !strcmp(FIELD, caller)) {
            fleet->forced = 1;
            fleet->status = atoi(FIELD);
        } else if (!strcmp(kind, "gpu") && fleet->count < MAX_GPUS) {
            Gpu *gpu = &fleet->gpus[fleet->count++];
            TEXT(gpu->uuid);
            TEXT(gpu->name);
            int *numbers[] = {&gpu->parent,  &gpu->major,    &gpu->minor,        &gpu->memory_mib,
                              &gpu->unified, &gpu->mig_mode, &gpu->compute_mode, &gpu->stranger_mib};
            for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) *numbers[i] = atoi(FIELD);
        }
    }
    fclose(file);
}

#define READ_FLEET                \
    Fleet fleet;                  \
    read_fleet(&fleet, __func__); \
    if (fleet.forced) return fleet.status

static int card_of(const Fleet *fleet, int gpu) { return fleet->gpus[gpu].parent < 0 ? gpu : fleet->gpus[gpu].parent; }

static const char *lost_flag(char *path, const Fleet *fleet, int gpu) {
    char name[64];
    snprintf(name, sizeof name, "lost/%s", fleet->gpus[card_of(fleet, gpu)].uuid);
    return beside_library(path, name);
}

static int is_lost(const Fleet *fleet, int gpu) {
    char path[PATH_MAX];
    return access(lost_flag(path, fleet, gpu), F_OK) == 0;
}

/* Never closed, since closing any descriptor of a file drops the process's locks on it. It sits above the low
 * numbers, which a miniature suite may close. */
static int ledger(void) {
    static int fd = -1;
    char path[PATH_MAX];
    if (fd < 0) fd = fcntl(open(beside_library(path, "ledger"), O_RDONLY | O_CLOEXEC), F_DUPFD_CLOEXEC, 512);
    return fd;
}

static struct flock slot_range(int type, int gpu, int slot, int mib) {
    return (struct flock){.l_type = type, .l_start = ((off_t)gpu * SLOTS + slot) * SLOT_MIB, .l_len = mib};
}

static Holder slot_holder(int gpu, int slot) {
    struct flock range = slot_range(F_WRLCK, gpu, slot, SLOT_MIB);
    if (fcntl(ledger(), F_OFD_GETLK, &range) || range.l_type == F_UNLCK) return (Holder){0, 0};
    return (Holder){range.l_pid, (int)range.l_len};
}

static int free_mib(const Fleet *fleet, int gpu) {
    int left = fleet->gpus[gpu].memory_mib - fleet->gpus[gpu].stranger_mib;
    for (int slot = 0; slot < SLOTS; slot++) left -= slot_holder(gpu, slot).mib;
    return left < 0 ? 0 : left;
}
