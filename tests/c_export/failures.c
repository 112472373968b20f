/* Makes each call of the stand-in driver fail in turn, with three exported models in one program. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "chooser.h"
#include "decoder.h"
#include "towers.h"

extern int calls, failing_call, depth, retained;
static _Alignas(16) char memory[4][1 << 16];

#define USE(name)                                                                                  \
    static int use_##name(const char *folder) {                                                    \
        name##_model *model;                                                                       \
        name##_session *session = NULL;                                                            \
        name##_tensor x = {0}, y = {0};                                                            \
        int status = name##_load(folder, 0, &model);                                               \
        if (!status) status = name##_create_session(model, &session);                              \
        for (int step = 0; step < 3 && !status; step++) {                                          \
            x.data = memory[step], y.data = memory[step + 1], x.bytes = y.bytes = sizeof *memory;  \
            for (int dim = 0; dim < name##_input(0)->rank; dim++)                                  \
                x.shape[dim] = name##_input(0)->shape[dim].low;                                    \
            if ((status = name##_run(session, &x, &y, NULL)))                                      \
                assert(!name##_run(session, &x, &y, NULL)); /* The session has survived. */        \
        }                                                                                          \
        assert(!status || strstr(name##_error(), "failed with"));                                  \
        name##_free_session(session);                                                              \
        name##_free(model);                                                                        \
        assert(depth == 0 && retained == 0);                                                       \
        return status;                                                                             \
    }
USE(decoder)
USE(towers)
USE(chooser)

int main(int count, char **folders) {
    assert(count == 4 && !use_chooser(folders[3]) && !use_decoder(folders[1]) && !use_towers(folders[2]));
    int all = calls, failed = 0;
    for (failing_call = 0; failing_call < all; failing_call++) {
        calls = 0;
        failed += use_decoder(folders[1]) || use_towers(folders[2]) || use_chooser(folders[3]);
    }
    assert(failed >= all - 6); /* Freeing reports nothing. */
    return 0;
}
