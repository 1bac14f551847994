//! Each program's stack and call depth, read from its instructions, so on any kernel and with no
//! code left out as dead.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};
use aya_obj::Object;
use aya_obj::generated::bpf_insn;

/// Linux 6.1 rounds each frame up to this, and an empty one too.
const FRAME_UNIT: u32 = 32;
const FRAME_POINTER: u8 = 10;

const CLASS: u8 = 0x07;
const LOAD: u8 = 0x01;
const STORE_CONSTANT: u8 = 0x02;
const STORE: u8 = 0x03;
const ADD_CONSTANT: u8 = 0x07;
const LOAD_CONSTANT: u8 = 0x18;
const CALL: u8 = 0x85;
const MOVE: u8 = 0xbf;
/// In the source register's place: what the constant of a call or a load is.
const HELPER: u8 = 0;
const FUNCTION: u8 = 1;
const CALLBACK: u8 = 4;
const TIMER_SET_CALLBACK: i32 = 170;

#[derive(Clone)]
pub struct Frame {
    pub function: String,
    /// Before rounding.
    pub bytes: u32,
}

pub struct Usage {
    pub instructions: usize,
    /// The chain of calls that takes the most stack, and the one with the most frames.
    pub largest: Vec<Frame>,
    pub deepest: Vec<Frame>,
}

struct Function {
    frame: Frame,
    /// Each by its first instruction.
    callees: Vec<usize>,
    /// A timer's callback runs later, on a stack of its own.
    timers: Vec<usize>,
}

pub fn bytes(chain: &[Frame]) -> u32 {
    let rounded = |frame: &Frame| frame.bytes.max(1).next_multiple_of(FRAME_UNIT);
    chain.iter().map(rounded).sum()
}

/// By the programs' names.
pub fn analyse(object: &[u8]) -> Result<BTreeMap<String, Usage>> {
    let mut object = Object::parse(object)?;
    let mut names = HashMap::new();
    for function in object.functions.values() {
        let info = function
            .func_info
            .func_info
            .first()
            .context("the object has no BTF")?;
        let name = format!("{:#}", rustc_demangle::demangle(&function.name));
        names.insert(info.type_id, name.replace("proxy_ebpf::", ""));
    }
    let sections = object
        .functions
        .keys()
        .map(|&(section, _)| section)
        .collect();
    object.relocate_calls(&sections)?;

    let usages = object.programs.iter().map(|(name, program)| {
        let linked = &object.functions[&program.function_key()];
        let (infos, mut functions) = (&linked.func_info.func_info, BTreeMap::new());
        let mut end = linked.instructions.len();
        for info in infos.iter().rev() {
            let start = info.insn_off as usize;
            let body = &linked.instructions[start..end];
            functions.insert(start, Function::read(&names[&info.type_id], start, body));
            end = start;
        }
        (name.clone(), usage(&functions, linked.instructions.len()))
    });
    Ok(usages.collect())
}

fn usage(functions: &BTreeMap<usize, Function>, instructions: usize) -> Usage {
    let timers = functions.values().flat_map(|function| &function.timers);
    let roots: Vec<_> = timers.copied().chain([0]).collect();
    Usage {
        instructions,
        largest: worst_chain(functions, &roots, bytes),
        deepest: worst_chain(functions, &roots, |chain| chain.len() as u32),
    }
}

/// BPF has no recursion, so this ends.
fn worst_chain(
    functions: &BTreeMap<usize, Function>,
    starts: &[usize],
    cost: fn(&[Frame]) -> u32,
) -> Vec<Frame> {
    let chains = starts.iter().map(|start| {
        let Function { frame, callees, .. } = &functions[start];
        [vec![frame.clone()], worst_chain(functions, callees, cost)].concat()
    });
    chains.max_by_key(|chain| cost(chain)).unwrap_or_default()
}

impl Function {
    fn read(name: &str, start: usize, body: &[bpf_insn]) -> Self {
        let targets = |code, kind| -> Vec<_> {
            let jumps = (start + 1..)
                .zip(body)
                .filter(|(_, step)| (step.code, step.src_reg()) == (code, kind));
            jumps
                .map(|(next, step)| next.wrapping_add_signed(step.imm as isize))
                .collect()
        };
        let (mut callees, mut timers) = (targets(CALL, FUNCTION), targets(LOAD_CONSTANT, CALLBACK));
        let sets_timer = |step: &bpf_insn| {
            (step.code, step.src_reg(), step.imm) == (CALL, HELPER, TIMER_SET_CALLBACK)
        };
        if !body.iter().any(sets_timer) {
            callees.append(&mut timers);
        }
        callees.sort_unstable();
        callees.dedup();
        let frame = Frame {
            function: name.to_owned(),
            bytes: frame_bytes(body),
        };
        Self {
            frame,
            callees,
            timers,
        }
    }
}

/// The lowest place that a function uses, or takes the address of.
fn frame_bytes(body: &[bpf_insn]) -> u32 {
    let offsets = body.iter().enumerate().filter_map(|(index, step)| {
        match (step.code & CLASS, step.dst_reg(), step.src_reg()) {
            (LOAD, _, FRAME_POINTER) | (STORE | STORE_CONSTANT, FRAME_POINTER, _) => {
                Some(step.off.into())
            }
            (_, register, FRAME_POINTER) if step.code == MOVE => body[index + 1..]
                .iter()
                .find(|next| next.dst_reg() == register)
                .filter(|next| next.code == ADD_CONSTANT)
                .map(|next| next.imm),
            _ => None,
        }
    });
    offsets.fold(0, i32::min).unsigned_abs()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(code: u8, to: u8, from: u8, off: i16, imm: i32) -> bpf_insn {
        bpf_insn {
            code,
            _bitfield_align_1: [],
            _bitfield_1: bpf_insn::new_bitfield_1(to, from),
            off,
            imm,
        }
    }

    #[test]
    fn frames_are_rounded_and_a_timer_has_a_stack_of_its_own() {
        let spill = |offset| step(0x7b, FRAME_POINTER, 1, offset, 0);
        let address = [
            step(MOVE, 2, FRAME_POINTER, 0, 0),
            step(ADD_CONSTANT, 2, 0, 0, -72),
        ];
        let loop_over = |distance| step(LOAD_CONSTANT, 2, CALLBACK, 0, distance);
        let bodies = [
            (
                "main",
                vec![
                    step(CALL, 0, FUNCTION, 0, 9),
                    spill(-8),
                    address[0],
                    address[1],
                ],
            ),
            ("search", vec![loop_over(9)]),
            (
                "round",
                vec![
                    loop_over(9),
                    step(CALL, 0, HELPER, 0, TIMER_SET_CALLBACK),
                    spill(-33),
                ],
            ),
            ("timer", vec![spill(-200)]),
        ];
        let functions = (0..).step_by(10).zip(bodies);
        let functions =
            functions.map(|(start, (name, body))| (start, Function::read(name, start, &body)));
        let usage = usage(&functions.collect(), 0);

        assert_eq!(
            (usage.deepest.len(), bytes(&usage.deepest)),
            (3, 96 + 32 + 64)
        );
        assert_eq!((usage.largest.len(), bytes(&usage.largest)), (1, 224));
    }
}
