/* The names and attributes of datatypes, and the deprecated functions for attributes. */
#include "../check.h"

/* MPI_Type_dup gives the duplicate the rest of the text, and fails at its end. */
static int copy_rest(MPI_Datatype type, int key, void *state, void *value, void *copy, int *flag) {
    (void)type, (void)key, (void)state;
    *(char **)copy = (char *)value + 1;
    *flag = 1;
    return *(char *)value ? MPI_SUCCESS : MPI_ERR_OTHER;
}

static int delete_from_type(MPI_Datatype type, int key, void *value, void *state) {
    int bytes;
    (void)key;
    MPI_Type_size(type, &bytes);
    SHOW("delete '%s' with %s from %d bytes", (char *)value, (char *)state, bytes);
    return MPI_SUCCESS;
}

static const char *attribute_of(MPI_Datatype type, int key) {
    char *value;
    int flag;
    MPI_Type_get_attr(type, key, &value, &flag);
    return flag ? value : "nothing";
}

TEST(caching_on_datatypes_follows_dup_and_free) {
    MPI_Type_copy_attr_function *copiers[] = {MPI_TYPE_NULL_COPY_FN, MPI_TYPE_DUP_FN, copy_rest};
    MPI_Datatype type, copy, pair;
    int keys[3];
    MPI_Type_contiguous(3, MPI_SHORT, &type);
    FOR(i, 3)
        MPI_Type_create_keyval(copiers[i], i == 2 ? delete_from_type : MPI_TYPE_NULL_DELETE_FN,
                               keys + i, "state");
    /* MPICH 5.0.2 may fail to replace an attribute that is not the only one. */
    MPI_Type_set_attr(type, keys[2], "old");
    FOR(i, 3) MPI_Type_set_attr(type, keys[2 - i], "new");
    MPI_Type_dup(type, &copy);
    FOR(i, 3) SHOW("the duplicate has %s", attribute_of(copy, keys[i]));
    MPI_Type_contiguous(2, MPI_INT, &pair);
    CHECK(!strcmp(attribute_of(pair, keys[1]), "nothing"));
    MPI_Type_free(&copy);

    MPI_Type_set_attr(MPI_DOUBLE, keys[2], "");
    handle_errors(MPI_ERRORS_RETURN);
    CHECK(MPI_Type_dup(MPI_DOUBLE, &copy));
    MPI_Type_delete_attr(MPI_DOUBLE, keys[2]);
    CHECK(!strcmp(attribute_of(MPI_DOUBLE, keys[2]), "nothing"));
    FOR(i, 3) MPI_Type_free_keyval(keys + i);
    EQ(keys[2], MPI_KEYVAL_INVALID);
    MPI_Type_free(&type), MPI_Type_free(&pair);
}

TEST(caching_keeps_each_kind_of_key_to_its_objects) {
    int for_types, for_comms, flag;
    void *value;
    handle_errors(MPI_ERRORS_RETURN);
    MPI_Type_create_keyval(MPI_TYPE_NULL_COPY_FN, MPI_TYPE_NULL_DELETE_FN, &for_types, NULL);
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, MPI_COMM_NULL_DELETE_FN, &for_comms, NULL);
    FAILS(MPI_Comm_set_attr(WORLD, for_types, NULL), MPI_ERR_KEYVAL);
    FAILS(MPI_Type_set_attr(MPI_INT, for_comms, NULL), MPI_ERR_KEYVAL);
    FAILS(MPI_Type_get_attr(MPI_INT, MPI_TAG_UB, &value, &flag), MPI_ERR_KEYVAL);
    FAILS(MPI_Type_free_keyval(&for_comms), MPI_ERR_KEYVAL);
    FAILS(MPI_Comm_free_keyval(&for_types), MPI_ERR_KEYVAL);
    EQ(MPI_Type_free_keyval(&for_types), MPI_SUCCESS);
    EQ(MPI_Comm_free_keyval(&for_comms), MPI_SUCCESS);
}

TEST(caching_has_deprecated_forms) {
    MPI_Comm copy;
    int key, flag, *value;
    MPI_Keyval_create(MPI_DUP_FN, MPI_NULL_DELETE_FN, &key, NULL);
    MPI_Attr_put(WORLD, key, &rank);
    MPI_Comm_dup(WORLD, &copy);
    MPI_Attr_delete(WORLD, key);
    MPI_Attr_get(WORLD, key, &value, &flag);
    CHECK(!flag);
    MPI_Comm_get_attr(copy, key, &value, &flag);
    CHECK(flag && value == &rank);
    MPI_Attr_get(WORLD, MPI_TAG_UB, &value, &flag);
    CHECK(flag && *value >= 32767);
    MPI_Keyval_free(&key);
    EQ(key, MPI_KEYVAL_INVALID);
    MPI_Comm_free(&copy);
}

static int is_named(MPI_Datatype type, const char *wanted) {
    char name[MPI_MAX_OBJECT_NAME];
    int len;
    MPI_Type_get_name(type, name, &len);
    return !strcmp(name, wanted) && len == (int)strlen(wanted);
}

TEST(caching_a_name_changes_only_that_datatype) {
    char text[2 * MPI_MAX_OBJECT_NAME] = {0};
    MPI_Datatype type, copy;
    MPI_Type_contiguous(2, MPI_INT, &type);
    CHECK(is_named(type, ""));
    MPI_Type_set_name(type, " a pair");
    MPI_Type_dup(type, &copy);
    CHECK(is_named(type, " a pair") && is_named(copy, ""));
    MPI_Type_set_name(MPI_FLOAT, "single");
    CHECK(is_named(MPI_FLOAT, "single"));
    MPI_Type_set_name(MPI_FLOAT, "MPI_FLOAT");
    MPI_Type_set_name(type, memset(text, 'n', MPI_MAX_OBJECT_NAME - 1));
    CHECK(is_named(type, text));
    MPI_Type_free(&type), MPI_Type_free(&copy);
}
