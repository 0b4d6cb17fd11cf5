/* The threads that share an operation, and their scratch memory. One caller at a time. */
#pragma once
#include <stddef.h>

typedef void Task(const void *job, int index, char *scratch);

/* Use this many threads from now on, the caller included. */
void pool_resize(int threads);

/* Memory that a job's tasks share, valid until the next call. NULL if there is none to be had. */
char *pool_shared(size_t bytes);

/* Make each thread's `scratch` at least this large. Returns 0, or -1 if memory ran out. */
int pool_reserve(size_t bytes);

/* Run tasks 0 to count - 1, and return when all have ended. */
void pool_run(Task *task, const void *job, int count);
