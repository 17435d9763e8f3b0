//! The graph API's behaviour, on the best device, with the optimizer off and on.

mod bad_input;
mod capture;
mod conditionals;
mod definition;
mod devices;
mod executable;
mod fixture;
mod graph_buffers;
mod kernels;
mod misuse;
mod named;
mod ordering;
mod ownership;
mod parameters;
mod pictures;
mod scale;
mod scenarios;
mod transfers;
mod updates;
