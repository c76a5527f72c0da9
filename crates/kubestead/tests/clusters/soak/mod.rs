mod dnf;
mod kills;
mod upstream;
mod virtual_machine;
