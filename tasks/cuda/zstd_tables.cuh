// The entropy tables of zstd, from RFC 8878, whose section numbers the comments give. One thread builds each.
// It follows huffman.cuh.

constexpr unsigned MIN_ACCURACY = 5, MAX_ACCURACY = 8;  // An FSE table has 2^accuracy states.
constexpr unsigned WEIGHT_ACCURACY = 6;                 // The most for the table of Huffman weights.
constexpr unsigned FSE_SYMBOLS = 64;                    // More than any table has.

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

    // What `step_back` needs to know of a symbol. It does not depend on the state, so lanes can look it up at once.
    struct alignas(4) Step {
        unsigned short share;
        Byte first, most_bits;
    };

    __device__ Step step_to(unsigned symbol) const {
        return {share[symbol], (Byte)first[symbol], Byte(accuracy - highest_bit(share[symbol]))};
    }

    // The state that a stream's last symbol leaves. Of that symbol's states it is the one that reads the most bits.
    __device__ unsigned last_state(Step step) const { return (1u << accuracy) + states[step.first]; }

    // Moves from the state of the next symbol to one of the step's symbol, and returns the bits that lead back.
    __device__ Bits step_back(unsigned& state, Step step) const {
        const unsigned width = step.most_bits - (state >> step.most_bits < step.share);
        const Bits bits = {state & (1u << width) - 1, width};
        state = (1u << accuracy) + states[step.first + (state >> width) - step.share];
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

// The Huffman code of the literals (4.2).
struct LiteralCode : Alphabet<256> {
    // Makes the code for `distinct` sorted bytes, two or more.
    __device__ void build(unsigned distinct) {
        unsigned of_length[MAX_CODE_BITS + 1] = {}, next_code[MAX_CODE_BITS + 1];
        find_lengths(distinct, of_length);
        for (unsigned length = MAX_CODE_BITS, code = 0; length; code = (code + of_length[length--]) / 2)
            next_code[length] = code;  // The longest codes are the lowest (4.2.1.3).
        for (unsigned byte = 0; byte < 256; byte++) codes[byte] = lengths[byte] ? next_code[lengths[byte]]++ : 0;
    }

    // Writes the code as a decoder needs it (4.2.1), in the shorter of two forms. Returns false if neither holds it.
    __device__ bool describe(Description& out, FseTable& table) {
        unsigned listed = 255;  // The last byte's weight follows from the others.
        while (!lengths[listed]) listed--;
        const bool compressed = describe_compressed(out, listed, table);
        if (listed > 128 || (compressed && out.size() <= 1 + (listed + 1) / 2)) return compressed;
        out.bit_count = 0;
        out.put({127 + listed, 8});
        for (unsigned byte = 0; byte < listed; byte += 2)
            out.put({weight(byte) << 4 | (byte + 1 < listed ? weight(byte + 1) : 0), 8});
        return true;
    }

private:
    __device__ unsigned weight(unsigned byte) const {
        return lengths[byte] ? lengths[rarest_first[0]] + 1 - lengths[byte] : 0;
    }

    // Writes the weights through FSE, with two states that take turns (4.2.1.2).
    __device__ bool describe_compressed(Description& out, unsigned listed, FseTable& table) {
        unsigned* weight_counts = nodes;  // The tree is no longer needed.
        for (unsigned symbol = 0; symbol < FSE_SYMBOLS; symbol++) weight_counts[symbol] = 0;
        for (unsigned byte = 0; byte < listed; byte++) weight_counts[weight(byte)]++;
        table.build(weight_counts, listed, WEIGHT_ACCURACY);
        if (!table.accuracy) return false;  // The stream's end could not be told.
        out.bit_count = 8;
        table.describe(out);
        unsigned states[2];
        for (unsigned byte = listed; byte--;) {
            const FseTable::Step step = table.step_to(weight(byte));
            if (byte + 2 >= listed) states[byte % 2] = table.last_state(step);
            else out.put(table.step_back(states[byte % 2], step));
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
