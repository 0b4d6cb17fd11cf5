/* `Express.take`, straight from a rank's frame. Whatever it does not expect, it leaves untouched to Python. */
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <errno.h>
#include <linux/aio_abi.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { BEFORE_SENT, BEFORE_IDS, FIRST, LAST, QUOTED, SOCKETS, STEPS, TIMES, READING, LONGEST_TICK, FRAME, ARGUMENTS };
enum { IS_CLOSING, BUFFERED, WRITE, FD, HEAD, TAIL }; /* a socket's fields */
enum { GROUP = 64 };                                  /* writes in one system call */

typedef struct {
    char *at;
    Py_ssize_t size;
} Bytes;

static aio_context_t context; /* 0 where the system refuses one; the transports then get every chunk */

static int view(PyObject *object, Bytes *bytes) {
    return object && PyBytes_AsStringAndSize(object, &bytes->at, &bytes->size) == 0;
}

static int skip(Bytes *frame, PyObject *expected) {
    Bytes mark;
    if (!view(expected, &mark) || frame->size < mark.size || memcmp(frame->at, mark.at, mark.size)) return 0;
    frame->at += mark.size, frame->size -= mark.size;
    return 1;
}

/* A msgpack integer of up to 32 bits, or -1. */
static long long number(Bytes *frame) {
    const unsigned char *at = (unsigned char *)frame->at;
    if (!frame->size || (at[0] > 0x7F && (at[0] < 0xCC || at[0] > 0xCE))) return -1;
    int width = at[0] > 0x7F ? 1 << (at[0] - 0xCC) : 0;
    if (frame->size <= width) return -1;
    long long value = width ? 0 : at[0];
    for (int i = 1; i <= width; i++) value = value << 8 | at[i];
    frame->at += 1 + width, frame->size -= 1 + width;
    return value;
}

static PyObject *http_chunk(PyObject *socket, Bytes text) {
    char line[18] = {[16] = '\r', '\n'};
    Bytes parts[5] = {{line + 16, 2}, [2] = text, [4] = {"\r\n", 2}};
    if (!view(PyTuple_GetItem(socket, HEAD), parts + 1) || !view(PyTuple_GetItem(socket, TAIL), parts + 3)) return NULL;
    Py_ssize_t size = parts[1].size + text.size + parts[3].size;
    for (size_t rest = size; rest; rest >>= 4, parts[0].size++) *--parts[0].at = "0123456789abcdef"[rest & 15];
    PyObject *chunk = PyBytes_FromStringAndSize(NULL, parts[0].size + size + 2);
    char *at = chunk ? PyBytes_AsString(chunk) : NULL;
    for (int i = 0; at && i < 5; at += parts[i++].size) memcpy(at, parts[i].at, parts[i].size);
    return chunk;
}

/* Fills both lists, if the frame is the step that is due and each of its tokens is plain. */
static int read_step(PyObject *const *given, PyObject *ids, PyObject *chunks) {
    Bytes frame, text;
    long long due = PyLong_AsLongLong(given[FIRST]) + PyList_Size(given[STEPS]);
    if (due > PyLong_AsLongLong(given[LAST]) || !view(given[FRAME], &frame)) return 0;
    if (!skip(&frame, given[BEFORE_SENT]) || number(&frame) != due || !skip(&frame, given[BEFORE_IDS])) return 0;
    for (Py_ssize_t i = 0, count = PyList_Size(ids); i < count; i++) {
        long long id = number(&frame);
        if (id < 0 || id > PY_SSIZE_T_MAX || !view(PyTuple_GetItem(given[QUOTED], id), &text) || !text.size) return 0;
        PyList_SetItem(ids, i, PyLong_FromLongLong(id));
        PyList_SetItem(chunks, i, http_chunk(PyList_GetItem(given[SOCKETS], i), text));
    }
    return frame.size == 0 && !PyErr_Occurred();
}

static int ask(PyObject *socket, int question) {
    PyObject *answer = PyObject_CallNoArgs(PyTuple_GetItem(socket, question));
    int truth = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    return truth;
}

/* With a call for each, a reader on this host takes the core after every write. On a socket that doesn't block,
 * Linux's "asynchronous" writes are over when `io_submit` returns. */
static int write_together(struct iocb **writes, long count, Py_ssize_t *sent) {
    struct io_event results[GROUP];
    for (long left = syscall(SYS_io_submit, context, count, writes); left > 0;) {
        long got = syscall(SYS_io_getevents, context, left, left, results, NULL);
        if (got < 0 && errno != EINTR) return PyErr_SetFromErrno(PyExc_OSError), 0;
        for (long i = 0; i < got; i++, left--) sent[results[i].data] = results[i].res > 0 ? results[i].res : 0;
    }
    return 1;
}

/* A descriptor is its transport's only until that closes: then it may be another client's. And it is written to only
 * if the transport holds nothing back. The transport gets the rest, and so meets a full or broken socket itself. */
static int forward(PyObject *sockets, PyObject *chunks, Py_ssize_t from, Py_ssize_t count) {
    struct iocb room[GROUP], *writes[GROUP];
    Bytes bytes[GROUP];
    Py_ssize_t sent[GROUP], direct = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *socket = PyList_GetItem(sockets, from + i);
        int closing = ask(socket, IS_CLOSING), held = closing ? closing : ask(socket, BUFFERED);
        if (held < 0 || !view(PyList_GetItem(chunks, from + i), bytes + i)) return 0;
        sent[i] = closing ? bytes[i].size : 0;
        long fd = PyLong_AsLong(PyTuple_GetItem(socket, FD));
        if (held || fd < 0 || !context) continue;
        room[i] = (struct iocb){.aio_lio_opcode = IOCB_CMD_PWRITE, .aio_data = i, .aio_fildes = fd};
        room[i].aio_buf = (uintptr_t)bytes[i].at, room[i].aio_nbytes = bytes[i].size;
        writes[direct++] = room + i;
    }
    if (direct && !write_together(writes, direct, sent)) return 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (sent[i] == bytes[i].size) continue;
        PyObject *write = PyTuple_GetItem(PyList_GetItem(sockets, from + i), WRITE);
        PyObject *done = PyObject_CallFunction(write, "y#", bytes[i].at + sent[i], bytes[i].size - sent[i]);
        if (!done) return 0;
        Py_DECREF(done);
    }
    return 1;
}

/* What the `AwakeClock` would say. */
static PyObject *awake_time(PyObject *reading, PyObject *longest_tick) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    double since = now.tv_sec + now.tv_nsec * 1e-9 - PyFloat_AsDouble(PyList_GetItem(reading, 0));
    double longest = PyFloat_AsDouble(longest_tick);
    return PyFloat_FromDouble(PyFloat_AsDouble(PyList_GetItem(reading, 1)) + (since < longest ? since : longest));
}

static PyObject *take(PyObject *module, PyObject *const *given, Py_ssize_t arguments) {
    if (arguments != ARGUMENTS) return PyErr_Format(PyExc_TypeError, "take needs %d arguments", ARGUMENTS);
    Py_ssize_t count = PyList_Size(given[SOCKETS]), at = 0;
    if (count <= 0) return count ? NULL : Py_NewRef(Py_False);
    PyObject *ids = PyList_New(count), *chunks = PyList_New(count), *now = NULL;
    int taken = ids && chunks && read_step(given, ids, chunks);
    PyErr_Clear(); /* nothing has been sent, so Python can still take the step */
    if (taken && (now = awake_time(given[READING], given[LONGEST_TICK]))) {
        while (at < count && forward(given[SOCKETS], chunks, at, Py_MIN(count - at, GROUP))) at += GROUP;
        if (at >= count && PyList_Append(given[STEPS], ids) == 0) PyList_Append(given[TIMES], now);
    }
    Py_XDECREF(ids), Py_XDECREF(chunks), Py_XDECREF(now);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(taken);
}

static PyMethodDef functions[] = {{"take", (PyCFunction)(void *)take, METH_FASTCALL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "router._express", .m_methods = functions};

PyMODINIT_FUNC PyInit__express(void) {
    if (!context) syscall(SYS_io_setup, (long)GROUP, &context);
    return PyModuleDef_Init(&definition);
}
