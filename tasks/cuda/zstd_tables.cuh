// The entropy tables of zstd, from RFC 8878. One thread builds each. Section numbers are the RFC's.

typedef unsigned char Byte;
typedef unsigned long long Word;

constexpr unsigned MAX_CODE_BITS = 11;                       // Of a Huffman code.
constexpr unsigned MIN_ACCURACY = 5, MAX_ACCURACY = 8;       // An FSE table has 2^accuracy states.
constexpr unsigned WEIGHT_ACCURACY = 6;                      // The most for the table of Huffman weights.
constexpr unsigned FSE_SYMBOLS = 64, DESCRIPTION_BYTES = 288;  // More than any table needs.

__device__ inline unsigned highest_bit(unsigned value) { return 31 - __clz(value); }

// A field of a bit stream.
struct Bits {
    Word value;
    unsigned count;

    // These bits, with the others above them.
    __device__ Bits then(Bits above) const { return {value | above.value << count, count + above.count}; }
};

// Writes a short bit stream into bytes, from the lowest bit up.
struct Description {
    Byte bytes[DESCRIPTION_BYTES];
    unsigned bit_count;

    __device__ unsigned size() const { return (bit_count + 7) / 8; }

    __device__ void put(Bits bits) {
        for (unsigned done = 0; done < bits.count;) {
            const unsigned used = bit_count % 8, taken = min(8 - used, bits.count - done);
            const unsigned part = (unsigned)(bits.value >> done) & (1u << taken) - 1;
            bytes[bit_count / 8] = (used ? bytes[bit_count / 8] : 0) | part << used;
            bit_count += taken, done += taken;
        }
    }

    __device__ void pad_to_byte() { bit_count = 8 * size(); }
};

// A table for finite state entropy coding (4.1). States count from the table's size to twice that.
struct FseTable {
    unsigned accuracy;                  // 0 if there is one symbol, which then takes no bits.
    unsigned short share[FSE_SYMBOLS];  // How many states each symbol has.
    unsigned short first[FSE_SYMBOLS];  // Where they begin in `states`.
    Byte states[1 << MAX_ACCURACY];     // Each symbol's states in rising order, less the table's size.
    Byte symbols[1 << MAX_ACCURACY];    // The symbol of each state.

    // Makes the table for symbols that occur so often, `total` times in all.
    __device__ void build(const unsigned* counts, unsigned total, unsigned max_accuracy) {
        unsigned distinct = 0;
        for (unsigned symbol = 0; symbol < FSE_SYMBOLS; symbol++) distinct += counts[symbol] > 0;
        const unsigned wanted = max(max(highest_bit(total), 2u) - 2, highest_bit(distinct) + 1);
        accuracy = distinct == 1 ? 0 : min(max(wanted, MIN_ACCURACY), max_accuracy);
        share_states(counts, total);
        spread_states();
    }

    // The state that a stream's last symbol leaves. Of that symbol's states it is the one that reads the most bits.
    __device__ unsigned last_state(unsigned symbol) const { return (1u << accuracy) + states[first[symbol]]; }

    // Moves from the state of the next symbol to one of `symbol`, and returns the bits that lead back.
    __device__ Bits step_back(unsigned& state, unsigned symbol) const {
        const unsigned count = share[symbol], most = accuracy - highest_bit(count);
        const unsigned width = most - (state >> most < count);
        const Bits bits = {state & (1u << width) - 1, width};
        state = (1u << accuracy) + states[first[symbol] + (state >> width) - count];
        return bits;
    }

    // A state as a decoder reads its first one.
    __device__ Bits opening(unsigned state) const { return {state - (1u << accuracy), accuracy}; }

    // Writes the table as a decoder needs it (4.1.1). A table of one symbol is just that symbol.
    __device__ void describe(Description& out) const {
        if (!accuracy) return out.put({symbols[0], 8});
        out.put({accuracy - MIN_ACCURACY, 4});
        for (unsigned symbol = 0, left = 1u << accuracy; left; left -= share[symbol++]) {
            // Of the values from 0 to left + 1, the lowest take one bit less.
            const unsigned value = share[symbol] + 1, width = highest_bit(left + 1) + 1;
            const unsigned short_values = (1u << width) - (left + 2);
            if (value < short_values) out.put({value, width - 1});
            else out.put({value < 1u << (width - 1) ? value : value + short_values, width});
            if (share[symbol]) continue;
            unsigned further_absent = 0;
            while (!share[symbol + 1]) symbol++, further_absent++;
            for (; further_absent >= 3; further_absent -= 3) out.put({3, 2});
            out.put({further_absent, 2});
        }
        out.pad_to_byte();
    }

private:
    // Gives each symbol that occurs its part of the states, and at least one.
    __device__ void share_states(const unsigned* counts, unsigned total) {
        int left = 1 << accuracy;
        for (unsigned symbol = 0; symbol < FSE_SYMBOLS; symbol++) {
            share[symbol] = counts[symbol] ? max(((counts[symbol] << accuracy) + total / 2) / total, 1u) : 0;
            left -= share[symbol];
        }
        while (left) {  // The largest share feels the rounding least.
            unsigned largest = 0;
            for (unsigned symbol = 1; symbol < FSE_SYMBOLS; symbol++)
                if (share[symbol] > share[largest]) largest = symbol;
            const int change = max(left, -max(share[largest] / 8, 1));
            share[largest] += change, left -= change;
        }
    }

    __device__ void spread_states() {
        const unsigned size = 1u << accuracy, step = size / 2 + size / 8 + 3;
        for (unsigned symbol = 0, state = 0, end = 0; symbol < FSE_SYMBOLS; symbol++) {
            for (unsigned i = 0; i < share[symbol]; i++, state = (state + step) & size - 1) symbols[state] = symbol;
            first[symbol] = end += share[symbol];
        }
        for (unsigned state = size; state--;) states[--first[symbols[state]]] = state;
    }
};

// A Huffman code for bytes (4.2).
struct HuffmanCode {
    Byte lengths[256];  // 0 for a byte that does not occur.
    unsigned short codes[256];
    unsigned longest;

    __device__ Bits of(Byte byte) const { return {codes[byte], lengths[byte]}; }

    // Makes the code for `distinct` bytes, two or more, which `rarest_first` lists. It overwrites `work`.
    __device__ void build(const unsigned* counts, const Byte* rarest_first, unsigned distinct, unsigned* work) {
        unsigned of_length[MAX_CODE_BITS + 1] = {};
        count_lengths(counts, rarest_first, distinct, work, of_length);
        limit_lengths(of_length);
        for (unsigned byte = 0; byte < 256; byte++) lengths[byte] = 0;
        unsigned next_code[MAX_CODE_BITS + 1];
        for (unsigned length = MAX_CODE_BITS, rank = 0, code = 0; length; length--) {
            for (unsigned i = 0; i < of_length[length]; i++) lengths[rarest_first[rank++]] = length;
            next_code[length] = code;  // The longest codes are the lowest (4.2.1.3).
            code = (code + of_length[length]) / 2;
        }
        longest = lengths[rarest_first[0]];
        for (unsigned byte = 0; byte < 256; byte++) codes[byte] = lengths[byte] ? next_code[lengths[byte]]++ : 0;
    }

    // Writes the code as a decoder needs it (4.2.1), in the shorter of two forms. Returns false if neither holds it.
    __device__ bool describe(Description& out, FseTable& table, unsigned* counts) const {
        unsigned listed = 255;  // The last byte's weight follows from the others.
        while (!lengths[listed]) listed--;
        const bool compressed = describe_compressed(out, listed, table, counts);
        if (listed > 128 || (compressed && out.size() <= 1 + (listed + 1) / 2)) return compressed;
        out.bit_count = 0;
        out.put({127 + listed, 8});
        for (unsigned byte = 0; byte < listed; byte += 2)
            out.put({weight(byte) << 4 | (byte + 1 < listed ? weight(byte + 1) : 0), 8});
        return true;
    }

private:
    __device__ unsigned weight(unsigned byte) const { return lengths[byte] ? longest + 1 - lengths[byte] : 0; }

    // Counts the leaves at each depth of Huffman's tree. Deeper ones count as MAX_CODE_BITS.
    __device__ static void count_lengths(
        const unsigned* counts, const Byte* rarest_first, unsigned distinct, unsigned* nodes, unsigned* of_length
    ) {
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

    // Writes the weights through FSE, with two states that take turns (4.2.1.2).
    __device__ bool describe_compressed(Description& out, unsigned listed, FseTable& table, unsigned* counts) const {
        for (unsigned symbol = 0; symbol < FSE_SYMBOLS; symbol++) counts[symbol] = 0;
        for (unsigned byte = 0; byte < listed; byte++) counts[weight(byte)]++;
        table.build(counts, listed, WEIGHT_ACCURACY);
        if (!table.accuracy) return false;  // The stream's end could not be told.
        out.bit_count = 8;
        table.describe(out);
        unsigned states[2];
        for (unsigned byte = listed; byte--;) {
            if (byte + 2 >= listed) states[byte % 2] = table.last_state(weight(byte));
            else out.put(table.step_back(states[byte % 2], weight(byte)));
        }
        out.put(table.opening(states[1]).then(table.opening(states[0])).then({1, 1}));
        out.bytes[0] = out.size() - 1;
        return out.size() - 1 < 128;
    }
};

// A number in a sequence, as a symbol and the further bits that tell it from others with that symbol.
struct Coded {
    unsigned symbol;
    Bits extra;
};

// Codes a number from `base` up, if each symbol from `base` on has as many extra bits as a hexadecimal digit of
// `widths` says, lowest first.
__device__ inline Coded coded_by_widths(unsigned number, unsigned base, Word widths) {
    for (unsigned symbol = base;; symbol++, widths >>= 4) {
        const unsigned width = widths & 15;
        if (number - base < 1u << width) return {symbol, {number - base, width}};
        base += 1u << width;
    }
}

// Codes a number by its highest bit.
__device__ inline Coded coded_by_magnitude(unsigned number, unsigned first_symbol) {
    const unsigned width = highest_bit(number);
    return {first_symbol + width, {number - (1u << width), width}};
}

// The three codes of 3.1.1.3.2.1.1.
__device__ inline Coded coded_literal_count(unsigned count) {
    if (count < 16) return {count, {0, 0}};
    return count < 64 ? coded_by_widths(count, 16, 0x433221111) : coded_by_magnitude(count, 19);
}

__device__ inline Coded coded_match_length(unsigned length) {
    const unsigned excess = length - 3;
    if (excess < 32) return {excess, {0, 0}};
    return excess < 128 ? coded_by_widths(excess, 32, 0x54433221111) : coded_by_magnitude(excess, 36);
}

__device__ inline Coded coded_offset(unsigned offset_value) { return coded_by_magnitude(offset_value, 0); }
