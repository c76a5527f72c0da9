//! The planner's rules, one file for each concern. None of them changes its arguments.

pub mod addons;
pub mod backups;
pub mod cloud;
pub mod dns;
pub mod drains;
pub mod etcd;
pub mod founding;
pub mod generations;
pub mod images;
pub mod machines;
pub mod moves;
pub mod nodes;
pub mod objects;
pub mod operator;
pub mod pools;
pub mod prelude;
pub mod preparations;
pub mod replacement;
pub mod restore;
pub mod retirement;
pub mod rollout;
pub mod rotation;
pub mod upgrade;
pub mod volumes;
