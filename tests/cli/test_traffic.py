"""The bytes charged to each kind of kernel, against counts on paper."""

from fp8train.tools.verify.hlo import instructions
from fp8train.tools.verify.traffic import moved_bytes

HLO = """
%reads_a_row (stack: f32[8,100], index: s32[]) -> bf16[1,100] {
  %index = s32[] parameter(1)
  %stack = f32[8,100]{1,0} parameter(0)
  %flat = f32[8,1,100]{2,1,0} bitcast(%stack)
  %row = f32[1,1,100]{2,1,0} dynamic-slice(%flat, %index), dynamic_slice_sizes={1,1,100}
  ROOT %narrow = bf16[1,100]{1,0} convert(%row)
}
%writes_a_row (stack: f32[8,100], row: f32[1,100]) -> (f32[8,100], f32[1,100]) {
  %stack = f32[8,100]{1,0} parameter(0)
  %row = f32[1,100]{1,0} parameter(1)
  %twice = f32[1,100]{1,0} add(%row, %row)
  %updated = f32[8,100]{1,0} dynamic-update-slice(%stack, %twice)
  ROOT %both = (f32[8,100]{1,0}, f32[1,100]{1,0}) tuple(%updated, %twice)
}
%multiplies_a_row (stack: f32[8,100], index: s32[]) -> f32[1,1] {
  %stack = f32[8,100]{1,0} parameter(0)
  %index = s32[] parameter(1)
  %row = f32[1,100]{1,0} dynamic-slice(%stack, %index), dynamic_slice_sizes={1,100}
  ROOT %gemm = f32[1,1]{1,0} custom-call(%row, %row), custom_call_target="__cublas$lt$matmul"
}
%sum (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  %b = f32[] parameter(1)
  ROOT %add = f32[] add(%a, %b)
}
%body (stack: f32[8,100]) -> f32[8,100] {
  %stack = f32[8,100]{1,0} parameter(0)
  %index = s32[] constant(0)
  %read = bf16[1,100]{1,0} fusion(%stack, %index), kind=kLoop, calls=%reads_a_row
  %aside = ((f32[8,100], s32[]), bf16[1,100]) fusion-start(%stack, %index), calls=%reads_a_row
  %awaited = bf16[1,100]{1,0} fusion-done(%aside)
  %product = f32[1,1]{1,0} fusion(%stack, %index), kind=kCustom, calls=%multiplies_a_row
  %own = f32[1,100]{1,0} custom-call(%read), custom_call_target="mosaic_gpu_v2"
  ROOT %write = (f32[8,100]{1,0}, f32[1,100]{1,0}) fusion(%stack, %own), calls=%writes_a_row
}
ENTRY %main (x: f32[8,100]) -> f32[8,100] {
  %x = f32[8,100]{1,0} parameter(0)
  %copy = f32[8,100]{1,0} copy(%x)
  %part = f32[2,100]{1,0} slice(%x), slice={[0:2], [0:100]}
  %start = f32[8,100]{1,0} all-reduce-start(%copy), to_apply=%sum
  %done = f32[8,100]{1,0} all-reduce-done(%start)
  ROOT %loop = f32[8,100]{1,0} while(%done), body=%body, config={"known_trip_count":{"n":"8"}}
}
"""


def test_each_kernel_is_charged_what_it_touches_as_often_as_it_runs():
    charged = {x.name: moved_bytes(x) for x in instructions(HLO) if moved_bytes(x)}
    assert charged == {
        "copy": 2 * 3200,
        "part": 2 * 800,
        "read": 8 * (400 + 4 + 200),
        "aside": 8 * (400 + 4 + 200),
        "own": 8 * (200 + 400),
        "write": 8 * (400 + 400 + 400),
    }
