// A pretend GPU is one file, its ledger, which is named after the GPU's UUID. Sizes are in MiB.
//
// The first line is the GPU's size. Each attempt to book memory appends a line:
//
//     booked|refused SIZE TOTAL OWNER
//
// TOTAL is the sum of all bookings on the GPU with this one, and OWNER is the pod, as namespace/name.
// A booking counts while a process holds a lock on the first byte of its line. So the kernel frees the memory
// of a process that dies, in whichever pod.
#pragma once
#pragma GCC visibility push(hidden)

#include <sys/types.h>

enum { MAX_GPUS = 64 };

struct gpu {
    char uuid[256];
    long size;
    int ledger;
    off_t own_line; // where this process's booking starts in the ledger, or 0 if it has none
};

// Opens the GPUs that this container was given, in the order of their UUIDs, and returns their number.
// They must stay open: closing a ledger frees all that the process has booked there.
int open_gpus(struct gpu gpus[MAX_GPUS]);

// Returns the memory that other processes hold, and calls `visit`, unless it is null, for each booking.
long used_by_others(const struct gpu *gpu, void (*visit)(const struct gpu *, long size, const char *owner));

// Replaces this process's booking. If `size` does not fit, it prints CUDA's error, keeps the old booking and
// returns 0.
int book(struct gpu *gpu, long size);

#pragma GCC visibility pop
