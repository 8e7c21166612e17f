// Finds the lengths of a Huffman code. It follows bits.cuh.

constexpr unsigned MAX_CODE_BITS = 11;  // The most that zstd allows.

// The symbols of a block, how often each occurs, and the length of its code. It lies in shared memory.
template <unsigned SYMBOLS>
struct Alphabet {
    unsigned counts[SYMBOLS];
    unsigned nodes[SYMBOLS];  // The inner nodes of Huffman's tree.
    unsigned short rarest_first[SYMBOLS];
    unsigned short codes[SYMBOLS];  // Each format assigns them in its own way.
    Byte lengths[SYMBOLS];          // 0 for a symbol that does not occur.

    __device__ Bits code_of(unsigned symbol) const { return {codes[symbol], lengths[symbol]}; }

    // Called by the whole warp.
    __device__ void clear() {
        for (unsigned symbol = threadIdx.x; symbol < SYMBOLS; symbol += WARP) counts[symbol] = lengths[symbol] = 0;
        __syncwarp();
    }

    // Sorts the symbols by their counts, with the whole warp. Returns how many occur.
    __device__ unsigned sort() {
        unsigned distinct = 0;
        __syncwarp();
        for (unsigned symbol = threadIdx.x; symbol < SYMBOLS; symbol += WARP) {
            const unsigned count = counts[symbol], key = count << 9 | symbol;
            if (count) {
                unsigned rank = 0;
                for (unsigned other = 0; other < SYMBOLS; other++)
                    rank += counts[other] && (counts[other] << 9 | other) < key;
                rarest_first[rank] = symbol;
            }
            distinct += __popc(__ballot_sync(ALL, count));
        }
        __syncwarp();
        return distinct;
    }

    // Sets the lengths of `distinct` sorted symbols, two or more, and counts those of each length. For one thread.
    __device__ void find_lengths(unsigned distinct, unsigned* of_length) {
        count_lengths(distinct, of_length);
        limit_lengths(of_length);
        for (unsigned length = MAX_CODE_BITS, rank = 0; length; length--)
            for (unsigned i = 0; i < of_length[length]; i++) lengths[rarest_first[rank++]] = length;
    }

private:
    // Counts the leaves at each depth of Huffman's tree. Deeper ones count as MAX_CODE_BITS.
    __device__ void count_lengths(unsigned distinct, unsigned* of_length) {
        // Inner nodes arise in rising order. Each holds its count, then its parent, and at last its depth.
        for (unsigned made = 0, leaf = 0, inner = 0; made < distinct - 1; made++) {
            unsigned sum = 0;
            for (unsigned child = 0; child < 2; child++) {
                if (leaf < distinct && (inner == made || counts[rarest_first[leaf]] <= nodes[inner]))
                    sum += counts[rarest_first[leaf++]];
                else sum += nodes[inner], nodes[inner++] = made;
            }
            nodes[made] = sum;
        }
        // Each inner node takes the place of a leaf, and has two below it.
        nodes[distinct - 2] = 0, of_length[1] = 2;
        for (unsigned node = distinct - 2; node--;) {
            const unsigned depth = nodes[node] = nodes[nodes[node]] + 1;
            of_length[min(depth, MAX_CODE_BITS)]--;
            of_length[min(depth + 1, MAX_CODE_BITS)] += 2;
        }
    }

    // Makes room for the leaves that were too deep, by moving the deepest of the others down.
    __device__ static void limit_lengths(unsigned* of_length) {
        unsigned room_taken = 0;
        for (unsigned length = 1; length <= MAX_CODE_BITS; length++)
            room_taken += of_length[length] << (MAX_CODE_BITS - length);
        for (; room_taken > 1u << MAX_CODE_BITS; room_taken--) {
            unsigned length = MAX_CODE_BITS - 1;
            while (!of_length[length]) length--;
            of_length[length]--, of_length[length + 1] += 2, of_length[MAX_CODE_BITS]--;
        }
    }
};
