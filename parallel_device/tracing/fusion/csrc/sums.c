/* A row's sum in NumPy's order: halves down to 128 elements, and those in eight lanes. Here the
 * lanes are a vector, which is several times as fast. */
#include "driver.h"

enum { LANES = 8, BLOCK = 128, TRIALS = 48 };

#define PAIRWISE(type)                                                                            \
    static type pairwise_##type(const type *x, npy_intp n) {                                      \
        typedef type Lanes                                                                        \
            __attribute__((vector_size(LANES * sizeof(type)), aligned(sizeof(type)), may_alias)); \
        if (n > BLOCK) {                                                                          \
            npy_intp half = n / 2 / LANES * LANES;                                                \
            return pairwise_##type(x, half) + pairwise_##type(x + half, n - half);                \
        }                                                                                         \
        type total = -0.0;                                                                        \
        npy_intp i = 0;                                                                           \
        if (n >= LANES) {                                                                         \
            Lanes r = *(const Lanes *)x;                                                          \
            for (i = LANES; i + LANES <= n; i += LANES) r += *(const Lanes *)(x + i);             \
            total = ((r[0] + r[1]) + (r[2] + r[3])) + ((r[4] + r[5]) + (r[6] + r[7]));            \
        }                                                                                         \
        for (; i < n; i++) total += x[i];                                                         \
        return total;                                                                             \
    }                                                                                             \
    static void sum_##type(char **args, const npy_intp *n, const npy_intp *steps, void *data) {   \
        *(type *)args[0] += pairwise_##type((const type *)args[1], *n);                           \
    }

PAIRWISE(float)
PAIRWISE(double)

PyUFuncGenericFunction faster_sum(PyUFuncGenericFunction numpys, void *data, int type, npy_intp n) {
    if (type != NPY_FLOAT && type != NPY_DOUBLE) return numpys;
    PyUFuncGenericFunction ours = type == NPY_FLOAT ? sum_float : sum_double;
    npy_intp steps[3] = {0, type == NPY_FLOAT ? sizeof(float) : sizeof(double), 0};
    char *row = PyMem_Malloc((size_t)(n * steps[1]));
    bool alike = row;
    uint64_t state = 1;
    for (int trial = 0; alike && trial < TRIALS; trial++) {
        for (npy_intp i = 0; i < n; i++) {
            state = state * 6364136223846793005u + 1442695040888963407u;
            double value = (double)(int64_t)state / (double)(1 + (state >> 20 & 1023));
            if (type == NPY_FLOAT)
                ((float *)row)[i] = (float)value;
            else
                ((double *)row)[i] = value;
        }
        union {
            double wide;
            float narrow;
        } first = {0}, second = {0};
        numpys((char *[]){(char *)&first, row, (char *)&first}, &n, steps, data);
        ours((char *[]){(char *)&second, row, (char *)&second}, &n, steps, data);
        alike = !memcmp(&first, &second, sizeof first);
    }
    PyMem_Free(row);
    return alike ? ours : numpys;
}
