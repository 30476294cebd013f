// The cluster layout, for several columns. A cluster is a set of rows that share many columns, and is as large as fits
// a block's shared memory together with a stripe of the rows of X that it needs.
//
// It lists its columns in rising order, and an entry's code is its column's place in that list, from 1. Code 0 stands
// for a row of zeros, and pads each row to whole pairs of entries. The rows are listed by length, so that those of one
// warp end together.
#pragma once
#include "warp.cuh"

constexpr int MOST_CLUSTER_ROWS = 1024;

// Where its part of each array starts, at a multiple of 16 bytes in the entries and the rows. As in cluster_cut.py.
struct alignas(16) Cluster {
  int first_column, first_entry, first_row, first_in_order;
};

// A `row` of -1 is padding, or stands for one that is too long for a cluster.
struct alignas(8) ClusterRow {
  int row;
  unsigned short first_pair, end_pair;
};
