# ruff: noqa: F821, RUF005
# mypy: ignore-errors
# How the kernels of a convolution find, read and write strips.
#
#   shape    the sizes (C, D, H, W) of the inputs or the outputs
#   place    the indices (n, c, d, h, w) at which a tile's strips start
#   live     the strips and channels of a tile that exist

import triton
import triton.language as tl


@triton.jit
def extent(C, D, H, W, COPIES: tl.constexpr, INDEX: tl.constexpr):
    # C and W come in units of a vector, which tells the compiler that accesses are aligned.
    one = tl.full((), 1, INDEX)
    D, H = D.to(INDEX) if DIMS > 2 else one, H.to(INDEX) if DIMS > 1 else one
    return C.to(INDEX) * (ACROSS * COPIES), D, H, W.to(INDEX) * SPAN


@triton.jit
def channels(C, INDEX: tl.constexpr):
    program, blocks = tl.program_id(0).to(INDEX), tl.cdiv(C, WIDTH)
    return (program % blocks * WIDTH + tl.arange(0, WIDTH))[None, :], program // blocks


@triton.jit
def locate(tile, N, c, shape, COLUMNS: tl.constexpr, ROWS: tl.constexpr):
    C, D, H, W = shape
    strip, strips = (tl.arange(0, BLOCK).to(C.dtype) + tile * BLOCK)[:, None], tl.cdiv(W, COLUMNS)
    band, bands = strip // strips, tl.cdiv(H, ROWS)
    n = band // bands // D
    return (n, c, band // bands % D, band % bands * ROWS, strip % strips * COLUMNS), (n < N) & (c < C)


@triton.jit
def below(place, shape, live, ROW: tl.constexpr):
    # The last band may lack its second row.
    n, c, d, h, w = place
    return (n, c, d, h + ROW, w), live & (h + ROW < shape[2]) if ROW > 0 else live


@triton.jit
def corner(group):
    group = tl.full((), group, tl.int32)
    return group // ROW_GROUPS // SIZE[1], group // ROW_GROUPS % SIZE[1], group % ROW_GROUPS * GROUP


@triton.jit
def tap_at(group, j):
    # The last group of a row may reach past it.
    kd, kh, kw = corner(group)
    exists = tl.full((), 1, tl.int1)
    if SIZE[2] < ROW_GROUPS * GROUP:
        exists &= kw + j < SIZE[2]
    return (kd * SIZE[1] + kh) * SIZE[2] + kw + j, exists


@triton.jit
def table_row(tables, c, C, group, j):
    k, exists = tap_at(group, j)
    row = ()
    for i in tl.static_range(len(tables)):
        row += (tl.load(tables[i] + (k * C + c if LAST else c * TAPS + k), (c < C) & exists).to(DTYPE),)
    return row


@triton.jit
def per_channel(numbers, operands, c, C):
    values = ()
    for i in tl.static_range(len(numbers)):
        values += (number(numbers[i]),)
    for i in tl.static_range(len(operands)):
        values += (tl.load(operands[i] + c, c < C).to(DTYPE),)
    return of_channel(values)


@triton.jit
def under(x, inputs, place, live, group, ROW: tl.constexpr):
    kd, kh, kw = corner(group)
    return padded(x, inputs, place, live, kd, kh, kw, ROW, UNDER)


@triton.jit
def padded(x, inputs, place, live, kd, kh, kw, ROW: tl.constexpr, PATTERN: tl.constexpr):
    n, c, d, h, w = place
    d = d * STRIDE[0] + (kd * DILATION[0] - BEFORE[0])
    h = h * STRIDE[1] + (kh * DILATION[1] + (ROW * STRIDE[1] - BEFORE[1]))
    w = w * STRIDE[2] + kw * DILATION[2]
    live &= (d >= 0) & (d < inputs[1]) & (h >= 0) & (h < inputs[2])
    values = read(x, inputs, (n, c // MULTIPLIER if MULTIPLIER > 1 else c, d, h, w), live, PATTERN)
    if PAD != 0:
        real, filled = inside(inputs, w, live, PATTERN), ()
        for i in tl.static_range(len(values)):
            filled += (tl.where(real[i], values[i], tl.full((), PAD, DTYPE)),)
        values = filled
    return values


@triton.jit
def over(place, c, outputs, live, kd, kh, kw, ROW: tl.constexpr):
    # The outputs whose tap (kd, kh, kw) lies on the inputs at `place`.
    d = place[2] + (BEFORE[0] - kd * DILATION[0])
    h = place[3] + (ROW + BEFORE[1] - kh * DILATION[1])
    live &= (d >= 0) & (d % STRIDE[0] == 0) & (d // STRIDE[0] < outputs[1])
    live &= (h >= 0) & (h % STRIDE[1] == 0) & (h // STRIDE[1] < outputs[2])
    w = place[4] // STRIDE[2] - kw // STRIDE[2] * DILATION[2]
    return (place[0], c, d // STRIDE[0], h // STRIDE[1], tl.multiple_of(w, (SPAN, SPAN))), live


@triton.jit
def inside(shape, w, live, PATTERN: tl.constexpr):
    real = ()
    for i in tl.static_range(len(OFFSETS[PATTERN])):
        at = w + OFFSETS[PATTERN][i] // SPAN * SPAN  # a vector is wholly in or out
        real += (live & (at >= 0) & (at < shape[3]),)
    return real


@triton.jit
def row_start(shape, place):
    C, D, H, W = shape
    n, c, d, h, _ = place
    return ((n * D + d) * H + h) * W * C + c if LAST else (((n * C + c) * D + d) * H + h) * W


@triton.jit
def read(tensor, shape, place, live, PATTERN: tl.constexpr):
    start, loaded = row_start(shape, place), ()
    for i in tl.static_range(len(STARTS[PATTERN])):
        w = place[4] + STARTS[PATTERN][i]
        at, real = start + (w * shape[0] if LAST else w), live & (w >= 0) & (w < shape[3])
        if SPAN == 1:
            loaded += (tl.load(tensor + at, real, 0.0).to(DTYPE),)
        else:
            vector = tl.load(tensor + at[:, :, None] + tl.arange(0, SPAN), real[:, :, None], 0.0)
            loaded += taken_apart(vector.to(DTYPE))
    values = ()
    for i in tl.static_range(len(PLACES[PATTERN])):
        if PLACES[PATTERN][i] < 0:
            values += zeros(1)
        else:
            values += (loaded[PLACES[PATTERN][i]],)
    return values


@triton.jit
def read_fields(fields, shape, place, live, PATTERN: tl.constexpr):
    known = ()
    for _ in tl.static_range(len(PLACES[PATTERN])):
        known += ((),)
    for f in tl.static_range(len(fields)):
        known = extended(known, read(fields[f], shape, place, live, PATTERN))
    return known


@triton.jit
def write(tensor, shape, place, live, values, ROWS: tl.constexpr):
    COLUMNS: tl.constexpr = len(values) // ROWS
    for row in tl.static_range(ROWS):
        own_place, exists = below(place, shape, live, row)
        start = row_start(shape, own_place)
        for i in tl.static_range(0, COLUMNS, SPAN):
            w = place[4] + i
            at, real = start + (w * shape[0] if LAST else w), exists & (w < shape[3])
            if SPAN == 1:
                tl.store(tensor + at, values[row * COLUMNS + i], real)
            else:
                vector = put_together(values, row * COLUMNS + i)
                tl.store(tensor + at[:, :, None] + tl.arange(0, SPAN), vector, real[:, :, None])


@triton.jit
def taken_apart(vector):
    pieces = (vector,)
    for level in tl.static_range(1, HALVINGS + 1):
        evens, odds = (), ()
        for i in tl.static_range(len(pieces)):
            even, odd = tl.split(tl.reshape(pieces[i], (BLOCK, WIDTH, SPAN >> level, 2)))
            evens, odds = evens + (even,), odds + (odd,)
        pieces = evens + odds
    columns = ()
    for i in tl.static_range(SPAN):
        columns += (tl.reshape(pieces[i], (BLOCK, WIDTH)),)
    return columns


@triton.jit
def put_together(values, FIRST: tl.constexpr):
    pieces = ()
    for i in tl.static_range(SPAN):
        pieces += (tl.broadcast_to(values[FIRST + i].to(DTYPE), (BLOCK, WIDTH)),)
    for level in tl.static_range(1, HALVINGS + 1):
        joined = ()
        for i in tl.static_range(SPAN >> level):
            joined += (
                tl.reshape(tl.join(pieces[i], pieces[i + (SPAN >> level)]), (BLOCK, WIDTH, 1 << level)),
            )
        pieces = joined
    return pieces[0]


@triton.jit
def zeros(COUNT: tl.constexpr):
    values = ()
    for _ in tl.static_range(COUNT):
        values += (tl.full((BLOCK, WIDTH), 0, DTYPE),)
    return values


@triton.jit
def added(sums, values, real):
    updated = ()
    for i in tl.static_range(len(sums)):
        updated += (tl.where(real, sums[i] + values[i], sums[i]),)
    return updated


@triton.jit
def extended(rows, values):
    longer = ()
    for i in tl.static_range(len(rows)):
        longer += (rows[i] + (values[i],),)
    return longer


@triton.jit
def column(rows, AT: tl.constexpr):
    values = ()
    for i in tl.static_range(len(rows)):
        values += (rows[i][AT],)
    return values
