;; A component with two functions. Build it from this folder with either of:
;;   wasm-tools parse text.wat -o tools/text.wasm
;;   python build.py
(component
  (core module $text
    (memory (export "memory") 1)
    (global $free (mut i32) (i32.const 8))

    ;; Where the host puts a string. Each call has a new instance, so nothing need be freed.
    (func (export "realloc") (param i32 i32 i32) (param $size i32) (result i32)
      (drop (memory.grow (i32.add (i32.shr_u (local.get $size) (i32.const 16)) (i32.const 1))))
      (global.get $free)
      (global.set $free (i32.add (global.get $free) (local.get $size))))

    ;; A word starts at each byte above the space that does not follow another.
    (func (export "count-words") (param $at i32) (param $left i32) (result i32)
      (local $words i32) (local $inside i32) (local $letter i32)
      (block $done
        (loop $next
          (br_if $done (i32.eqz (local.get $left)))
          (local.set $letter (i32.gt_u (i32.load8_u (local.get $at)) (i32.const 32)))
          (local.set $words (i32.add (local.get $words) (i32.gt_u (local.get $letter) (local.get $inside))))
          (local.set $inside (local.get $letter))
          (local.set $at (i32.add (local.get $at) (i32.const 1)))
          (local.set $left (i32.sub (local.get $left) (i32.const 1)))
          (br $next)))
      (local.get $words))

    ;; Rounded up. It traps when the speed is zero.
    (func (export "reading-minutes") (param $words i32) (param $speed i32) (result i32)
      (i32.add
        (i32.div_u (local.get $words) (local.get $speed))
        (i32.ne (i32.rem_u (local.get $words) (local.get $speed)) (i32.const 0)))))

  (core instance $core (instantiate $text))
  (func (export "count-words") (param "text" string) (result u32)
    (canon lift (core func $core "count-words")
      (memory (core memory $core "memory")) (realloc (core func $core "realloc"))))
  (func (export "reading-minutes") (param "words" u32) (param "words-a-minute" u32) (result u32)
    (canon lift (core func $core "reading-minutes"))))
